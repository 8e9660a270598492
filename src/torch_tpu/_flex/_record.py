"""Records an eager call of `flex_attention` as one op, whose Python runs once for each shape."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from torch_tpu import _C
from torch_tpu._flex._mods import move_constants_to_host

Emitter = Callable[..., Sequence[Tensor]]


def _kind_of(leaf: Any) -> Any:
    """Returns `Tensor`, `float` for any number, the dtype of a CPU scalar, or else the leaf."""
    if torch.is_tensor(leaf):
        # Dynamo passes a Python float that changes between calls as such a scalar.
        return leaf.dtype if leaf.is_cpu and leaf.dim() == 0 else Tensor
    return float if isinstance(leaf, int | float) else leaf


@lru_cache(maxsize=256)
def _function_for(emit: Emitter, structure: TreeSpec, kinds: tuple[Any, ...]) -> _C.Function:
    for kind in kinds:
        if isinstance(kind, GraphModule):
            move_constants_to_host(kind)

    def body(tensors: list[Tensor], _: object, numbers: list[Any]) -> Sequence[Tensor]:
        def restore(kind: Any) -> Any:
            if isinstance(kind, torch.dtype):
                return torch.tensor(numbers.pop(0), dtype=kind, device="cpu")
            if kind is float:
                return numbers.pop(0)
            return tensors.pop(0) if kind is Tensor else kind

        return emit(*tree_unflatten(map(restore, kinds), structure))

    return _C.Function(body, False)


def record(emit: Emitter, *arguments: Any) -> Sequence[Tensor]:
    """Returns `emit(*arguments)`, which gets placeholders for the tensors among the arguments."""
    if _C.is_tracing():
        return emit(*arguments)
    leaves, structure = tree_flatten(arguments)
    kinds = tuple(map(_kind_of, leaves))
    tensors, numbers = [], []
    for leaf, kind in zip(leaves, kinds, strict=True):
        if kind is Tensor:
            tensors.append(leaf)
        elif kind is not leaf:
            numbers.append(leaf if kind is float else leaf.item())
    results = _function_for(emit, structure, kinds)(tensors, [], numbers)
    if isinstance(results, str):
        raise RuntimeError(f"flex_attention cannot run on the tpu device: {results}")
    return results
