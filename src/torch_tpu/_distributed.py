"""Registers "tpu_dist" as torch.distributed's backend for "tpu" tensors."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup, PrefixStore, Store

from torch_tpu import _C


def new_group(store: Store, rank: int, size: int, timeout: timedelta) -> dist.ProcessGroup:
    if _C.is_planning():
        backend = _C.new_simulated_backend(FakeProcessGroup._create_internal(rank, size))
    else:
        # After a restart the store still holds the addresses of dead ranks, on which Gloo would
        # hang. So each group takes a part of the store that no earlier group has used.
        store = _C.unused_part(store, rank, size, timeout)
        gloo = dist.ProcessGroupGloo(PrefixStore("gloo", store), rank, size, timeout)
        backend = _C.new_backend(gloo, store, timeout)
    # We build the whole group. If we returned only the backend, PyTorch would make Gloo the
    # default backend of a group that was created without naming one.
    group = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    for device in ("tpu", "cpu"):
        group._register_backend(torch.device(device), dist.ProcessGroup.BackendType.CUSTOM, backend)
    return group


def register() -> None:
    dist.Backend.register_backend("tpu_dist", new_group, devices=["tpu"])
