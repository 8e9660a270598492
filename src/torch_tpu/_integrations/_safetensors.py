"""safetensors rejects the device "tpu", so we load tensors on the CPU and then copy them."""

import abc
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from torch_tpu._patching import rebind


class _OnDevice:
    """Wraps a safetensors file or slice, and copies the tensors that it returns to the device."""

    def __init__(self, wrapped: Any, device: Any) -> None:
        self._wrapped, self._device = wrapped, device

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._wrapped, name)
        return lambda *arguments, **options: self._to_device(method(*arguments, **options))

    def _to_device(self, result: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self._device), result)


class _SliceOnDevice(_OnDevice):
    def __getitem__(self, index: Any) -> Any:
        return self._to_device(self._wrapped[index])


class _FileOnDevice(_OnDevice):
    def __enter__(self) -> "_FileOnDevice":
        self._wrapped = self._wrapped.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._wrapped.__exit__(*exception)

    def get_slice(self, name: str) -> _SliceOnDevice:
        return _SliceOnDevice(self._wrapped.get_slice(name), self._device)


def adapt(safetensors: Any) -> None:
    open_file = safetensors.safe_open

    # The original is a class, so ours must be one too, for annotations and `isinstance`.
    class safe_open(abc.ABC):  # noqa: B024
        __doc__ = open_file.__doc__

        def __new__(cls, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
            if not str(device).startswith("tpu"):
                return open_file(filename, framework, device, **options)
            return _FileOnDevice(open_file(filename, framework, "cpu", **options), device)

    safe_open.register(open_file)
    safe_open.register(_FileOnDevice)
    rebind([(open_file, safe_open)])
