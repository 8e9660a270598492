"""The backend of torch.compile.

AOTAutograd turns what Dynamo captured into ATen graphs, forward and backward. Each is then
recorded as a single op, by the lowerings that eager code uses.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule
from torch.utils.checkpoint import CheckpointPolicy

from torch_tpu import _C
from torch_tpu._compile._fuse import fuse
from torch_tpu._compile._nodes import is_on_device


def uses_device(module: GraphModule) -> bool:
    return any(is_on_device(node) for node in module.graph.nodes)


def _partition(joint: GraphModule, *arguments: Any, **options: Any) -> Any:
    # PyTorch can replay random ops only on its own devices, so checkpointing keeps their results.
    for node in joint.graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            for kept in [node, *node.users] if isinstance(node.meta["val"], tuple) else [node]:
                kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return min_cut_rematerialization_partition(joint, *arguments, **options)


def _compile_aten(module: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    forward = fuse(module).forward

    def run(*arguments: Any) -> Any:
        # Cuts keep what changes around the graph, such as a growing sequence, out of its program.
        _C.cut()
        results = forward(*arguments)
        _C.cut()
        return results

    return make_boxed_func(run)


def backend(
    module: GraphModule,
    examples: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """`mode` and `options` are Inductor's, and matter only to graphs on other devices."""
    if not uses_device(module):
        return torch._TorchCompileInductorWrapper(mode, options, dynamic=None)(module, examples)
    compiler = aot_autograd(
        fw_compiler=_compile_aten, partition_fn=_partition, keep_inference_input_mutations=True
    )
    return compiler(module, examples)
