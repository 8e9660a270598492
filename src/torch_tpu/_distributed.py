"""Registers "tpu_dist" as torch.distributed's backend for "tpu" tensors."""

import multiprocessing.util
import sys
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup, PrefixStore

from torch_tpu import _C


def new_group(request: Any, _options: Any) -> dist.ProcessGroup:
    """`request` is PyTorch's `_DistributedBackendOptions`."""
    store, timeout = request.store, request.timeout
    rank, size = request.group_rank, request.group_size
    if _C.is_planning():
        backend = _C.new_simulated_backend(FakeProcessGroup._create_internal(rank, size))
    else:
        # After a restart the store still holds the addresses of dead ranks, on which Gloo would
        # hang. So each group takes a part of the store that no earlier group has used.
        store = _C.unused_part(store, rank, size, timeout)
        gloo = dist.ProcessGroupGloo(PrefixStore("gloo", store), rank, size, timeout)
        members = request.global_ranks_in_group or list(range(size))
        backend = _C.new_backend(gloo, store, timeout, _default_backend(), members)
        # A child of multiprocessing ends without Python's exit handlers.
        if multiprocessing.parent_process() and not dist.is_initialized():
            multiprocessing.util.Finalize(None, leave_jobs, exitpriority=0)
    # We build the whole group. If we returned only the backend, PyTorch would make Gloo the
    # default backend of a group that was created without naming one.
    group = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    for device in ("tpu", "cpu"):
        group._register_backend(torch.device(device), dist.ProcessGroup.BackendType.CUSTOM, backend)
    return group


def _default_backend() -> Any:
    """Returns the default group's backend for "tpu", or None if there is none."""
    if world := dist.group.WORLD:
        with suppress(RuntimeError):
            return world._get_backend(torch.device("tpu"))
    return None


def leave_jobs() -> None:
    """Runs the collectives that other ranks may be waiting for, or tells them why it will not."""
    error = getattr(sys, "last_value", None) or sys.exc_info()[1]
    if isinstance(error, SystemExit):
        # `mp.spawn` exits while it handles the script's exception, which says more than a status.
        error = (error.__context__ or error) if error.code else None
    _C.leave_jobs("" if error is None else f"{type(error).__name__}: {error}")


def register(name: str = "tpu_dist") -> None:
    dist.Backend.register_backend(name, new_group, extended_api=True, devices=["tpu"])
