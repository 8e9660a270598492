"""The backend of torch.compile.

AOTAutograd turns what Dynamo captured into ATen graphs, forward and backward. Each is then
recorded as a single op, by the lowerings that eager code uses.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch._decomp import meta_table
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.partitioners import (
    default_partition,
    has_recomputable_ops,
    min_cut_rematerialization_partition,
)
from torch._inductor import list_mode_options
from torch.fx import GraphModule
from torch.utils.checkpoint import CheckpointPolicy

from torch_tpu import _C
from torch_tpu._C import CutReason
from torch_tpu._compile._draws import keep_host_draws
from torch_tpu._compile._fuse import fuse
from torch_tpu._compile._nodes import is_on_device, is_random
from torch_tpu._compile._program import Program
from torch_tpu._flex._custom_backward import mark_custom_backwards

_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_fused_attention_overrideable_backward


def _like_its_inputs(grad: torch.Tensor, *arguments: Any, **options: Any) -> Any:
    return tuple(None if x is None else torch.empty_like(x) for x in arguments[:4])


# torch 2.11 cannot trace this op by itself.
if _ATTENTION_BACKWARD.default not in meta_table:
    torch.library.register_fake(_ATTENTION_BACKWARD.default, _like_its_inputs)


def uses_device(module: GraphModule) -> bool:
    return any(is_on_device(node) for node in module.graph.nodes)


def _recompute_sparingly(joint: GraphModule, *arguments: Any, **options: Any) -> Any:
    # PyTorch can replay random ops only on its own devices, so checkpointing keeps their results.
    for node in joint.graph.nodes:
        if is_random(node):
            for kept in [node, *node.users] if isinstance(node.meta["val"], tuple) else [node]:
                kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return min_cut_rematerialization_partition(joint, *arguments, **options)


class _Compiler:
    """Compiles one captured graph: for inference, or as a forward and a backward pass.

    Cutting before and after the graph keeps the surrounding ops, whose shapes may change, out of
    its program. The cut policy lets a backward pass join the program of its own forward pass.
    """

    def __init__(self, reduces_overhead: bool) -> None:
        self.reduces_overhead = reduces_overhead
        self.recomputes = False

    def partition(self, joint: GraphModule, *arguments: Any, **options: Any) -> Any:
        self.recomputes = has_recomputable_ops(joint) or config.activation_memory_budget < 1
        divide = _recompute_sparingly if self.recomputes else default_partition
        return divide(joint, *arguments, **options)

    def inference(self, module: GraphModule, _: Sequence[Any]) -> Any:
        return self._wrap(module, CutReason.GRAPH_BEGINS, CutReason.GRAPH_ENDS)

    def forward(self, module: GraphModule, _: Sequence[Any]) -> Any:
        # Within one program, XLA would reuse what is meant to be recomputed.
        end = CutReason.GRAPH_ENDS if self.recomputes else CutReason.FORWARD_GRAPH_ENDS
        return self._wrap(module, CutReason.GRAPH_BEGINS, end)

    def backward(self, module: GraphModule, _: Sequence[Any]) -> Any:
        return self._wrap(module, CutReason.BACKWARD_GRAPH_BEGINS, CutReason.GRAPH_ENDS)

    def _wrap(self, module: GraphModule, begin: CutReason, end: CutReason) -> Any:
        fused = fuse(module)
        for program in fused.modules():
            if isinstance(program, Program):
                program.reduces_overhead = self.reduces_overhead
        record = fused.forward

        def run(*arguments: Any) -> Any:
            _C.cut(begin, id(self))
            results = record(*arguments)
            _C.cut(end, id(self))
            return results

        return make_boxed_func(run)


def backend(
    module: GraphModule,
    examples: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """`mode` and `options` are Inductor's. Here, only whether they ask for CUDA graphs matters."""
    if not uses_device(module):
        return torch._TorchCompileInductorWrapper(mode, options, dynamic=None)(module, examples)
    settings = {**list_mode_options(mode or "default"), **(options or {})}
    passes = _Compiler(reduces_overhead=bool(settings.get("triton.cudagraphs")))
    compiler = aot_autograd(
        inference_compiler=passes.inference,
        fw_compiler=passes.forward,
        bw_compiler=passes.backward,
        partition_fn=passes.partition,
        keep_inference_input_mutations=True,
    )
    mark_custom_backwards(module)
    extra_outputs = keep_host_draws(module)
    compiled = compiler(module, examples)
    if not extra_outputs:
        return compiled
    return lambda *arguments: compiled(*arguments)[:-extra_outputs]
