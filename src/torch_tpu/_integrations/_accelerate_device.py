"""Accelerate uses `torch.accelerator`, so it would prefer the CPU plugin to a real GPU."""

import functools
import os
from typing import Any

import torch

from torch_tpu._integrations._default_device import yields_to_cuda
from torch_tpu._patching import rebind


def adapt(imports: Any) -> None:
    # Releases of Accelerate without this function look for CUDA by themselves.
    if not hasattr(imports, "get_torch_accelerator_backend"):
        return
    find = imports.get_torch_accelerator_backend

    @functools.wraps(find)
    def find_backend(*arguments: Any, **options: Any) -> Any:
        names_tpu = os.environ.get("ACCELERATE_TORCH_DEVICE", "").startswith("tpu")
        if yields_to_cuda() and not names_tpu:
            return "cuda", torch.cuda
        return find(*arguments, **options)

    rebind([(find, find_backend)])
