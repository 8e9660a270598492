"""Runs `flex_attention`'s score and mask functions, which are written for one score, on a tile."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Interpreter, Node

from torch_tpu import _C

aten = torch.ops.aten
LOOK_UPS = {operator.getitem, aten.index.Tensor}
DIVISIONS = {operator.floordiv, operator.mod, aten.floor_divide.default, aten.remainder.Scalar}


def move_constants_to_host(body: GraphModule) -> None:
    """A program cannot use a device's tensor that is not its argument, such as the 0 of `x[0]`."""
    for node in body.graph.find_nodes(op="get_attr"):
        constant = getattr(body, node.target)
        if torch.is_tensor(constant) and constant.device.type == "tpu":
            with unset_fake_temporarily():
                setattr(body, node.target, constant.cpu())
            with body.graph.inserting_after(node):
                upload = body.graph.call_method("to", (node, constant.device))
            node.replace_all_uses_with(upload, partial(operator.is_not, upload))
            body.recompile()


class _OneScore(Interpreter):
    """Runs a function's graph under `vmap`. `extents` has the limit of each position argument."""

    def __init__(self, module: GraphModule, extents: dict[Node, int], dtype: torch.dtype) -> None:
        super().__init__(module)
        self.extents, self.dtype = extents, dtype
        self.extra_traceback = False

    def run_node(self, node: Node) -> Any:
        if _reads_an_operand(node):
            # A compiled graph has uploaded the Python float. The score's dtype is precise enough.
            return self.env[node.all_input_nodes[0]].to(self.dtype)
        run = partial(super().run_node, node)
        return _C.without_checks(run) if self._cannot_fail(node) else run()

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target in LOOK_UPS and torch.is_tensor(args[0]):
            indices = _as_list(args[1])
            if all(isinstance(index, int | Tensor) for index in indices):
                return _look_up(args[0], indices)
        if _lacks_a_batching_rule(target):
            # `vmap` would call the op once for each score, so we enter its kernel instead.
            return target._op_dk(DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        return super().call_function(target, args, kwargs)

    def _cannot_fail(self, node: Node) -> bool:
        """Spares `document[query]` and `query // 4` a check, for which each step would wait."""
        if node.target in DIVISIONS:
            return isinstance(node.args[1], int) and node.args[1] != 0
        if node.target not in LOOK_UPS:
            return False
        table = self.env[node.all_input_nodes[0]]
        limits = [
            self.extents.get(i) if isinstance(i, Node) else None for i in _as_list(node.args[1])
        ]
        sizes = table.shape if torch.is_tensor(table) else ()
        return all(limit and limit <= size for limit, size in zip(limits, sizes, strict=False))


def _lacks_a_batching_rule(target: Any) -> bool:
    """Whether the target is a custom op that `vmap` can neither batch nor decompose."""
    if not isinstance(target, torch._ops.OpOverload) or target.namespace in ("aten", "prims"):
        return False
    keys = DispatchKey.FuncTorchBatched, DispatchKey.CompositeImplicitAutograd
    return not any(map(target.has_kernel_for_dispatch_key, keys))


def _reads_an_operand(node: Node) -> bool:
    """Whether the node reads a float from a tensor, only for ops that could take the tensor."""
    return (
        node.target is aten._local_scalar_dense.default
        and isinstance(node.meta.get("val"), float | torch.SymFloat)
        and all(getattr(user.target, "_overloadname", "") == "Tensor" for user in node.users)
    )


def _as_list(indices: Any) -> list[Any]:
    return list(indices) if isinstance(indices, tuple | list) else [indices]


def _look_up(table: Tensor, indices: list[Any]) -> Tensor:
    """Like `table[*indices]`, which would read the value of an index that has no dimensions."""
    for dim, index in reversed(list(enumerate(indices))):
        if isinstance(index, int):
            table = table.select(dim, index)
    tensors = [index for index in indices if torch.is_tensor(index)]
    return aten.index(table, tensors) if tensors else table


@contextmanager
def _with_autograd() -> Iterator[None]:
    """Turns autograd back on within a lowering, without the user's hooks on saved tensors."""
    keep = Tensor.detach
    with (
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),
        torch.autograd.graph.saved_tensors_hooks(keep, keep),
    ):
        yield


@dataclass(frozen=True)
class Mod:
    """A score function or a mask function. `extents` is the shape of all scores."""

    module: GraphModule
    captured: Sequence[Any]
    extents: Sequence[int]

    def on_tile(self, scores: Sequence[Tensor], positions: Sequence[Tensor]) -> Tensor:
        """`scores` is empty for a mask. `positions` has a vector for each dimension of the tile."""
        inputs = self.module.graph.find_nodes(op="placeholder")[len(scores[:1]) :]
        extents = dict(zip(inputs, self.extents, strict=False))
        dtype = scores[0].dtype if scores else torch.float32

        def on_one(*arguments: Tensor) -> Any:
            own, place = arguments[: len(scores)], arguments[len(scores) :]
            # A backward graph takes the score's gradient after the positions, and returns a list.
            ordered = *own[:1], *place, *own[1:], *self.captured
            return _as_list(_OneScore(self.module, extents, dtype).run(*ordered))[0]

        function: Callable[..., Tensor] = on_one
        for dim in reversed(range(4)):
            along = [0 if other == dim else None for other in range(4)]
            function = torch.vmap(function, in_dims=(*[0] * len(scores), *along))
        return function(*scores, *positions)

    def as_backward(self, grad: Tensor, scores: Tensor, *positions: Tensor) -> Sequence[Tensor]:
        """Returns the gradient of the scores, if `module` is PyTorch's backward graph."""
        return [self.on_tile([scores, grad], positions).to(grad)]

    def gradients(
        self, learned: dict[int, Tensor], grad: Tensor, scores: Tensor, *positions: Tensor
    ) -> Sequence[Tensor]:
        """Returns the gradients of the scores and of `learned`, which replace captured tensors.

        PyTorch's own backward graph is for one score, and so cannot say how to sum over a tile.
        """
        with _with_autograd():
            leaves = [x.detach().requires_grad_() for x in (scores, *learned.values())]
            captured = dict(enumerate(self.captured)) | dict(zip(learned, leaves[1:], strict=True))
            modified = replace(self, captured=[*captured.values()]).on_tile(leaves[:1], positions)
            if not modified.requires_grad:
                return [torch.zeros_like(leaf) for leaf in leaves]
            return torch.autograd.grad(modified.to(grad), leaves, grad, materialize_grads=True)
