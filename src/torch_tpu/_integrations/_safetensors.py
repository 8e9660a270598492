"""safetensors has its own list of devices, so tensors for "tpu" go by way of the CPU."""

import abc
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from torch_tpu._patching import rebind


class _Moving:
    """Wraps an object of safetensors', whose methods then return their tensors on the device."""

    def __init__(self, wrapped: Any, device: Any) -> None:
        self._wrapped, self._device = wrapped, device

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._wrapped, name)
        return lambda *arguments, **options: self._move(method(*arguments, **options))

    def _move(self, result: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self._device), result)


class _MovingSlice(_Moving):
    def __getitem__(self, index: Any) -> Any:
        return self._move(self._wrapped[index])


class _MovingFile(_Moving):
    def __enter__(self) -> "_MovingFile":
        self._wrapped = self._wrapped.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._wrapped.__exit__(*exception)

    def get_slice(self, name: str) -> _MovingSlice:
        return _MovingSlice(self._wrapped.get_slice(name), self._device)


def adapt(safetensors: Any) -> None:
    open_file = safetensors.safe_open

    # A class, like the original, so that it still serves in annotations and in `isinstance`.
    class safe_open(abc.ABC):  # noqa: B024
        __doc__ = open_file.__doc__

        def __new__(cls, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
            if not str(device).startswith("tpu"):
                return open_file(filename, framework, device, **options)
            return _MovingFile(open_file(filename, framework, "cpu", **options), device)

    safe_open.register(open_file)
    safe_open.register(_MovingFile)
    rebind([(open_file, safe_open)])
