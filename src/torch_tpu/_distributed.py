"""Makes "tpu_dist" the device's backend of torch.distributed."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from torch_tpu import _C


def _new_group(store: Store, rank: int, size: int, timeout: timedelta) -> dist.ProcessGroup:
    gloo = dist.ProcessGroupGloo(PrefixStore("gloo", store), rank, size, timeout)
    backend = _C.new_backend(gloo, store, timeout)
    # Given only a backend, PyTorch would take Gloo for the default of a group that names none.
    group = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    for device in ("tpu", "cpu"):
        group._register_backend(torch.device(device), dist.ProcessGroup.BackendType.CUSTOM, backend)
    return group


def register() -> None:
    dist.Backend.register_backend("tpu_dist", _new_group, devices=["tpu"])
