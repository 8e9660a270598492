"""What the nodes of an ATen graph are and do."""

import operator
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from torch_tpu._compile._program import CONTROL_FLOW

aten = torch.ops.aten
# These address a whole storage, and a program gets only the elements of its inputs.
STORAGE_OPS = {aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter}


def value_of(node: Node) -> Any:
    return node.meta.get("val", node.meta.get("example_value"))


def devices_of(node: Node) -> list[torch.device]:
    tensors = filter(torch.is_tensor, tree_leaves(value_of(node)))
    return [tensor.device for tensor in tensors if tensor.device.type == "tpu"]


def is_on_device(node: Node) -> bool:
    return bool(devices_of(node))


def is_size(node: Node) -> bool:
    return type(value_of(node)) in (int, torch.SymInt)


def mutates(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return node.target is aten._unsafe_view.default or getattr(node.target, "is_view", False)


def base_of(node: Node) -> Node:
    return base_of(node.all_input_nodes[0]) if is_view(node) else node


def is_opaque(node: Node) -> bool:
    """Whether it has to run at every call, outside any program, as other people's Python does."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return node.target.name() not in CONTROL_FLOW
    if getattr(node.target, "overloadpacket", None) in STORAGE_OPS:
        return base_of(node.all_input_nodes[0]).op == "placeholder"
    if mutates(node):
        return node.target is not aten.copy_.default
    return getattr(node.target, "namespace", "aten") not in ("aten", "prims", "torch_tpu")
