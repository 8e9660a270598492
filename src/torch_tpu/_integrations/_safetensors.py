"""safetensors has its own list of devices, so tensors for "tpu" go by way of the CPU."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only


class _MovingFile:
    """An open file, whose methods return their tensors on the device."""

    def __init__(self, file: Any, device: Any) -> None:
        self._file, self._device = file, device

    def __enter__(self) -> "_MovingFile":
        self._file = self._file.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._file, name)
        return lambda *arguments: tree_map_only(
            torch.Tensor, lambda tensor: tensor.to(self._device), method(*arguments)
        )


def adapt(module: Any) -> None:
    # `load_file` and `load_model` look this up at each call, wherever they were imported to.
    open_file = module.safe_open

    def safe_open(*arguments: Any, **options: Any) -> Any:
        if not str(device := options.get("device")).startswith("tpu"):
            return open_file(*arguments, **options)
        return _MovingFile(open_file(*arguments, **options | {"device": "cpu"}), device)

    module.safe_open = safe_open
