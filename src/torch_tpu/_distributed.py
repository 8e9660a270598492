"""Makes "tpu_dist" the device's backend of torch.distributed."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup, PrefixStore, Store

from torch_tpu import _C


def new_group(store: Store, rank: int, size: int, timeout: timedelta) -> dist.ProcessGroup:
    if _C.is_planning():
        backend = _C.new_simulated_backend(FakeProcessGroup._create_internal(rank, size))
    else:
        # Gloo would hang on the addresses of dead ranks.
        store = _C.unused_part(store, rank, size, timeout)
        gloo = dist.ProcessGroupGloo(PrefixStore("gloo", store), rank, size, timeout)
        backend = _C.new_backend(gloo, store, timeout)
    # Given only a backend, PyTorch would take Gloo for the default of a group that names none.
    group = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    for device in ("tpu", "cpu"):
        group._register_backend(torch.device(device), dist.ProcessGroup.BackendType.CUSTOM, backend)
    return group


def register() -> None:
    dist.Backend.register_backend("tpu_dist", new_group, devices=["tpu"])
