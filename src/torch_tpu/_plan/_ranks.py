"""Simulates a job of several ranks within one process, which acts as rank 0."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from torch_tpu._patching import replacing


class _NoStore(Store):
    """An unusable store. A backend that tries to reach other ranks fails instead of hanging."""


def _ignore(*_: Any, **__: Any) -> None:
    pass


@contextmanager
def _torchrun_variables(world_size: int) -> Iterator[None]:
    variables = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": 1}
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update({name: str(value) for name, value in variables.items()})
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous)


@contextmanager
def simulate_ranks(world_size: int) -> Iterator[None]:
    if dist.is_initialized():
        raise RuntimeError("a plan with a world_size makes its own process group, but one exists")
    dist.init_process_group("tpu_dist", store=_NoStore(), rank=0, world_size=world_size)
    try:
        # The script's own call would raise, because the default group exists already.
        with _torchrun_variables(world_size), replacing(dist, "init_process_group", _ignore):
            yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
