"""A substitute for PyTorch/XLA, with the same module names and the most used functions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from torch_tpu import _C, _tpu

from . import _device_name, _missing, runtime
from .distributed import xla_multiprocessing

__all__ = ["device", "device_count", "devices", "launch", "manual_seed", "runtime", "step", "sync"]
__getattr__ = _missing.attributes_of(__name__)
_missing.explain_imports()
_device_name.translate()


def device(index: int | None = None) -> torch.device:
    return torch.device("tpu", _tpu.current_device() if index is None else index)


def devices() -> list[torch.device]:
    return [device(index) for index in range(device_count())]


def device_count() -> int:
    return runtime.addressable_device_count()


def sync(wait: bool = False, reset_scope: bool = True) -> None:
    _C.cut(_C.CutReason.MARK_STEP)
    if wait:
        _tpu.synchronize()


@contextmanager
def step() -> Iterator[None]:
    sync()
    yield
    sync()


def manual_seed(seed: int, device: object = None) -> None:
    _tpu.manual_seed(seed)


def launch(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    start_method: str = "spawn",
    debug_single_process: bool = False,
) -> None:
    nprocs = 1 if debug_single_process else None
    xla_multiprocessing.spawn(fn, args, nprocs, start_method=start_method)
