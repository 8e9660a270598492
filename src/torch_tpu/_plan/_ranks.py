"""Has this process play the first of several ranks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch._C._distributed_c10d import Store


class _NoStore(Store):
    """A backend that tries to reach other ranks fails at once, instead of waiting for them."""


def _ignore(*_: Any, **__: Any) -> None:
    pass


@contextmanager
def imagine_ranks(world_size: int) -> Iterator[None]:
    if dist.is_initialized():
        raise RuntimeError("a plan with a world_size makes its own process group, but one exists")
    torchrun = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": 1}
    dist.init_process_group("tpu_dist", store=_NoStore(), rank=0, world_size=world_size)
    try:
        with (
            mock.patch.dict(os.environ, {name: str(value) for name, value in torchrun.items()}),
            mock.patch.object(dist, "init_process_group", _ignore),
        ):
            yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
