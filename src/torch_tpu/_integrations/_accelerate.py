"""Accelerate has no distributed type for "tpu", so under torchrun each rank would train alone."""

import functools
import os
from types import ModuleType
from typing import Any

import torch

from torch_tpu import _tpu


def adapt(state: ModuleType) -> None:
    choose = state.PartialState._prepare_backend
    alone, data_parallel = state.DistributedType.NO, state.DistributedType.MULTI_GPU

    @functools.wraps(choose)
    def prepare_backend(self: Any, *arguments: Any, **options: Any) -> Any:
        backend, kind = choose(self, *arguments, **options)
        if kind != alone or int(os.environ.get("LOCAL_RANK", -1)) < 0:
            return backend, kind
        # Once the device is set, MULTI_GPU means only torch.distributed and DDP, and not CUDA.
        if self.device is None:
            self.device = torch.device("tpu", _tpu.current_device())
        return backend or "tpu_dist", data_parallel

    state.PartialState._prepare_backend = prepare_backend
