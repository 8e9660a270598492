"""Finds the score functions that call an `autograd.Function`, before AOTAutograd inlines it.

We usually differentiate a score function's forward graph, which would ignore such a `backward`.
"""

from typing import Any

import torch
from torch._higher_order_ops import flex_attention
from torch.fx import GraphModule, Node

# The kernel option that tells the backward pass to use PyTorch's backward graph.
CUSTOM_BACKWARD = "TPU_CUSTOM_BACKWARD"


def _calls_to(name: str, module: torch.nn.Module) -> list[Node]:
    graphs = [part.graph for part in module.modules() if isinstance(part, GraphModule)]
    nodes = [node for graph in graphs for node in graph.nodes]
    return [node for node in nodes if getattr(node.target, "__name__", None) == name]


def _is_learned(captured: Any) -> bool:
    value = captured.meta.get("example_value") if isinstance(captured, Node) else None
    return torch.is_tensor(value) and value.requires_grad


def mark_custom_backwards(module: GraphModule) -> None:
    for node in _calls_to(flex_attention.name(), module):
        arguments: Any = node.args
        score_mod, _, _, options, captured = arguments[3:8]
        owner: Any = node.graph.owning_module
        if not _calls_to("autograd_function_apply", getattr(owner, score_mod.target)):
            continue
        if any(map(_is_learned, captured)):
            raise NotImplementedError(
                "flex_attention on the tpu device: a score_mod that calls an autograd.Function "
                "cannot also capture a tensor that requires grad"
            )
        node.update_arg(6, {**options, CUSTOM_BACKWARD: True})
        owner.recompile()
