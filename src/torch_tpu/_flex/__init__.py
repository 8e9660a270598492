"""The kernels of `flex_attention`'s two higher-order ops, for eager and compiled code alike."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._higher_order_ops import flex_attention as forward_op
from torch._higher_order_ops import flex_attention_backward as backward_op
from torch._higher_order_ops.flex_attention import sdpa_dense, sdpa_dense_backward
from torch.fx import GraphModule

from torch_tpu import _C
from torch_tpu._flex._custom_backward import CUSTOM_BACKWARD
from torch_tpu._flex._mods import Mod
from torch_tpu._flex._record import record

# A block mask's tuple has the lists of partial and of full blocks here. It ends with the two block
# sizes and the mask function.
BLOCK_LISTS = slice(2, 6)
AUTOCAST = DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]


class _Call(NamedTuple):
    """What both passes need of an op's arguments."""

    operands: list[Tensor]
    scale: float
    options: dict[str, Any]
    blocks: list[Tensor]
    block_size: tuple[int, int]
    score_mod: GraphModule
    mask_mod: GraphModule
    score_captures: Sequence[Any]
    mask_captures: Sequence[Any]

    @staticmethod
    def of(operands: list[Tensor], score_mod: Any, *arguments: Any) -> "_Call":
        block_mask, scale, options, *captures = arguments
        *_, height, width, mask_mod = block_mask
        blocks = [x for x in block_mask[BLOCK_LISTS] if x is not None]
        mods = score_mod, mask_mod, *captures
        return _Call(operands, scale, options, blocks, (height, width), *mods)

    @property
    def unit(self) -> float:
        """The ops give their statistics to base 2, except under the name of this one backend."""
        return 1.0 if self.options.get("BACKEND") == "FLASH" else math.log(2)

    def has_tiles(self) -> bool:
        """PyTorch's switch for debugging passes plain functions, which must see whole scores."""
        are_graphs = all(isinstance(mod, GraphModule) for mod in (self.score_mod, self.mask_mod))
        return are_graphs and all(x.numel() > 0 for x in self.operands)

    def mods(self) -> tuple[Mod, Mod]:
        query, key, _ = self.operands
        extents = *query.shape[:3], key.size(2)
        score = Mod(self.score_mod, self.score_captures, extents)
        return score, Mod(self.mask_mod, self.mask_captures, extents)

    def in_tiles(self) -> _C.FlexCall:
        score, mask = self.mods()

        def modify(scores: Tensor, *positions: Tensor) -> list[Tensor]:
            return [score.on_tile([scores], positions), mask.on_tile([], positions).bool()]

        return _C.FlexCall(self.operands, self.scale, self.blocks, *self.block_size, modify)


def _laid_out_like(x: Tensor, model: Tensor) -> Tensor:
    """Gives `x` the strides that PyTorch promises: the order of `model`'s, with the width last."""
    order = [*sorted(range(3), key=lambda dim: -model.stride()[dim]), 3]
    return torch.empty_permuted(x.shape, order, dtype=model.dtype, device=x.device).copy_(x)


def _emit_forward(call: _Call) -> list[Tensor]:
    out, logsumexp, peak = call.in_tiles().forward()
    return [_laid_out_like(out, call.operands[0]), logsumexp / call.unit, peak / call.unit]


def _emit_backward(
    call: _Call,
    results: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    wanted: list[int],
    joint: GraphModule | None,
) -> list[Tensor]:
    out, logsumexp = results
    grad, grad_logsumexp = (
        torch.zeros_like(x) if given is None else given
        for x, given in zip(results, grads, strict=True)
    )
    # A captured tensor's gradient has a term for every score, too many to add up in 16 bits.
    originals = {i: call.score_captures[i] for i in wanted}
    learned = {i: x.to(torch.promote_types(x.dtype, torch.float32)) for i, x in originals.items()}
    score, _ = call.mods()
    found = call.in_tiles().backward(
        [out, logsumexp * call.unit],
        [grad, grad_logsumexp / call.unit],
        [*learned.values()],
        replace(score, module=joint).as_backward if joint else partial(score.gradients, learned),
    )
    of_captured = [x.to(model) for x, model in zip(found[3:], originals.values(), strict=True)]
    return [*map(_laid_out_like, found, call.operands), *of_captured]


def _forward(query: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> Any:
    call = _Call.of([query, key, value], *arguments)
    if not call.has_tiles():
        return sdpa_dense(query, key, value, *arguments)
    return tuple(record(_emit_forward, call))


def _learned_among(captured: Sequence[Any], joint: Any) -> list[int]:
    """Returns which captured tensors need a gradient. In compiled code, only the graph knows."""
    if not isinstance(joint, GraphModule):
        return [i for i, x in enumerate(captured) if torch.is_tensor(x) and x.requires_grad]
    # The graph returns the gradients of the score, of its four positions, and then of these.
    grads: Any = joint.graph.output_node().args[0]
    return [i for i, grad in enumerate(grads[5:]) if grad is not None]


def _backward(query: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> Any:
    results, grads, (score_mod, joint, *others) = arguments[:2], arguments[2:4], arguments[4:]
    call = _Call.of([query, key, value], score_mod, *others)
    if not call.has_tiles():
        return sdpa_dense_backward(query, key, value, *arguments)
    wanted = _learned_among(call.score_captures, joint)
    is_custom = CUSTOM_BACKWARD in call.options
    found = record(_emit_backward, call, results, grads, wanted, joint if is_custom else None)
    of_captured = dict(zip(wanted, found[3:], strict=True))
    return *found[:3], tuple(map(of_captured.get, range(len(call.score_captures))))


def _autocast(query: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> Any:
    dtype = torch.get_autocast_dtype("tpu")
    query, key, value = (
        x if x.dtype == torch.float64 else x.to(dtype) for x in (query, key, value)
    )
    with torch._C._SetExcludeDispatchKeyGuard(AUTOCAST, True):
        return forward_op(query, key, value, *arguments)


def register() -> None:
    forward_op.py_impl(DispatchKey.PrivateUse1)(_forward)
    forward_op.py_impl(AUTOCAST)(_autocast)
    backward_op.py_impl(DispatchKey.PrivateUse1)(_backward)
    backward_op.fallthrough(AUTOCAST)
