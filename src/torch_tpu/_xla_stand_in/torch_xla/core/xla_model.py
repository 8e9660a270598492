"""The substitute for the module that PyTorch/XLA scripts import as `xm`."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TextIO

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from torch_tpu import _tpu

from .. import _missing, device, runtime, sync

__getattr__ = _missing.attributes_of(__name__)

REDUCE_SUM, REDUCE_MUL, REDUCE_MIN, REDUCE_MAX = "sum", "mul", "min", "max"
REDUCE_AND, REDUCE_OR = "and", "or"
_OPS = {"sum": "SUM", "mul": "PRODUCT", "min": "MIN", "max": "MAX", "and": "BAND", "or": "BOR"}

mark_step = sync
get_ordinal = runtime.global_ordinal
get_local_ordinal = runtime.local_ordinal
xrt_world_size = runtime.world_size


def _has_peers() -> bool:
    """Returns whether there are other ranks, and if so makes sure that a process group exists.

    PyTorch/XLA's collectives need no process group, so a script may never have created one.
    """
    if runtime.world_size() > 1 and not dist.is_initialized():
        dist.init_process_group("tpu_dist")
    return runtime.world_size() > 1


def xla_device(n: int | None = None, devkind: object = None) -> torch.device:
    return device(n)


def wait_device_ops(devices: object = None) -> None:
    _tpu.synchronize()


def is_master_ordinal(local: bool = True) -> bool:
    return (get_local_ordinal() if local else get_ordinal()) == 0


def master_print(
    *args: Any, fd: TextIO | None = None, local: bool = False, flush: bool = False
) -> None:
    if is_master_ordinal(local):
        print(*args, file=fd or sys.stdout, flush=flush)


def add_step_closure(
    closure: Callable[..., Any], args: Sequence[Any] = (), run_async: bool = False
) -> None:
    closure(*args)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, reduce_type: str, scale: float) -> Any:
        return all_reduce(reduce_type, [tensor.clone()], scale)[0]

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        raise NotImplementedError("to differentiate an all_reduce, use torch.distributed.nn")


def all_reduce(
    reduce_type: str,
    inputs: Any,
    scale: float = 1.0,
    groups: object = None,
    pin_layout: bool = True,
) -> Any:
    """Returns a new tensor for a single tensor, and reduces a list of tensors in place."""
    if groups:
        raise NotImplementedError("for `groups`, use torch.distributed.new_group and all_reduce")
    if torch.is_tensor(inputs):
        return _AllReduce.apply(inputs, reduce_type, scale)  # type: ignore[no-untyped-call]
    for tensor in inputs:
        if _has_peers():
            dist.all_reduce(tensor, getattr(dist.ReduceOp, _OPS[reduce_type]))
        if scale != 1:
            tensor.mul_(scale)
    return inputs


def reduce_gradients(
    optimizer: torch.optim.Optimizer, groups: object = None, pin_layout: bool = True
) -> None:
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    grads = [weight.grad for weight in weights if weight.grad is not None]
    all_reduce(REDUCE_SUM, grads, 1 / runtime.world_size(), groups)


def optimizer_step(
    optimizer: torch.optim.Optimizer,
    barrier: bool = False,
    optimizer_args: dict[str, Any] | None = None,
    groups: object = None,
    pin_layout: bool = True,
) -> Any:
    reduce_gradients(optimizer, groups)
    return optimizer.step(**optimizer_args or {})


def mesh_reduce(tag: str, data: Any, reduce_fn: Callable[[list[Any]], Any]) -> Any:
    gathered = [_on_cpu(data)] * runtime.world_size()
    if _has_peers():
        dist.all_gather_object(gathered, gathered[0])
    return reduce_fn(gathered)


def rendezvous(tag: str, payload: bytes = b"") -> Any:
    return mesh_reduce(tag, payload, list)


def _on_cpu(data: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), data)


def save(
    data: Any, file_or_path: Any, master_only: bool = True, global_master: bool = False
) -> None:
    if not master_only or is_master_ordinal(local=not global_master):
        torch.save(_on_cpu(data), file_or_path)
