"""Importing this module enables `dist.init_process_group("xla", init_method="xla://")`."""

from collections.abc import Iterator
from typing import Any

from torch._C._distributed_c10d import HashStore
from torch.distributed.rendezvous import register_rendezvous_handler, rendezvous

from torch_tpu import _distributed

from .. import runtime


def _rendezvous(url: str, **options: Any) -> Iterator[Any]:
    if runtime.world_size() == 1:
        return iter([(HashStore(), 0, 1)])
    return rendezvous("env://", **options)  # type: ignore[no-any-return]


_distributed.register("xla")
register_rendezvous_handler("xla", _rendezvous)
