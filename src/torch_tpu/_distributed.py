"""Makes "tpu_dist" the device's backend of torch.distributed."""

import time
import uuid
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup, PrefixStore, Store

from torch_tpu import _C


def _unused_part(store: Store, rank: int, size: int, timeout: timedelta) -> Store:
    """torchrun's store outlives a restart, and Gloo would hang on the addresses of dead ranks."""
    token = uuid.uuid4().hex
    if rank > 0:
        store.set(f"token/{rank}", token)
        store.wait([f"prefix/{token}"], timeout)
        part = PrefixStore(store.get(f"prefix/{token}").decode(), store)
        part.set(f"joined/{rank}", "")
        return part
    part, deadline = PrefixStore(token, store), time.monotonic() + timeout.total_seconds()
    for other in range(1, size):
        # The token may still be that of an earlier attempt.
        while not part.check([f"joined/{other}"]):
            if time.monotonic() > deadline:
                raise dist.DistBackendError(f"rank {other} has not joined the group in {timeout}")
            if store.check([f"token/{other}"]):
                store.set(f"prefix/{store.get(f'token/{other}').decode()}", token)
            time.sleep(0.002)
    return part


def new_group(store: Store, rank: int, size: int, timeout: timedelta) -> dist.ProcessGroup:
    if _C.is_planning():
        backend = _C.new_imagined_backend(FakeProcessGroup._create_internal(rank, size))
    else:
        store = _unused_part(store, rank, size, timeout)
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
