"""What the nodes of an ATen graph are and do."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from torch_tpu._compile._program import CONTROL_FLOW

aten = torch.ops.aten
# These ops address a whole storage, but a program gets only the elements of its inputs.
STORAGE_OPS = {aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter}
EMPTY_OPS = {aten.empty, aten.empty_strided, aten.empty_permuted}
# The ops of these namespaces only call ATen ops on the device. "torch_attn" has `varlen_attn`.
TRANSPARENT = {"aten", "prims", "torch_attn", "torch_tpu"}
FLEX_OPS = {"flex_attention", "flex_attention_backward"}


def value_of(node: Node) -> Any:
    return node.meta.get("val", node.meta.get("example_value"))


def tensors_of(node: Node) -> list[torch.Tensor]:
    return list(filter(torch.is_tensor, tree_leaves(value_of(node))))


def devices_of(node: Node) -> list[torch.device]:
    return [tensor.device for tensor in tensors_of(node) if tensor.device.type == "tpu"]


def is_on_device(node: Node) -> bool:
    return bool(devices_of(node))


def is_size(node: Node) -> bool:
    return type(value_of(node)) in (int, torch.SymInt)


def is_arithmetic(node: Node) -> bool:
    """Whether the node is Python's arithmetic on scalars, such as sizes."""
    is_op = isinstance(node.target, torch._ops.OperatorBase) or node.target is operator.getitem
    return node.op == "call_function" and not is_op and not tensors_of(node)


def makes_host_tensor(node: Node) -> bool:
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return len(devices_of(node)) < len(tensors_of(node))
    return bool(tensors_of(node)) and not is_on_device(node)


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def mutates(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return node.target is aten._unsafe_view.default or getattr(node.target, "is_view", False)


def base_of(node: Node) -> Node:
    return base_of(node.all_input_nodes[0]) if is_view(node) else node


def bodies_of(node: Node) -> list[GraphModule]:
    names = [str(source.target) for source in node.all_input_nodes if source.op == "get_attr"]
    attributes = [operator.attrgetter(name)(node.graph.owning_module) for name in names]
    return [attribute for attribute in attributes if isinstance(attribute, GraphModule)]


def _needs_the_host(body: GraphModule) -> bool:
    """Whether a branch or a loop's body does more on the host than to build constants."""
    constants = {node for node in body.graph.nodes if node.op == "get_attr"}
    for node in body.graph.nodes:
        if is_opaque(node):
            return True
        if makes_host_tensor(node):
            can_vary = is_random(node) or getattr(node.target, "overloadpacket", None) in EMPTY_OPS
            operands = {source for source in node.all_input_nodes if tensors_of(source)}
            if can_vary or not operands <= constants:
                return True
            constants.add(node)
    return False


def is_opaque(node: Node) -> bool:
    """Whether the node has to run at every call, outside any program, as a custom op does."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        if node.target.name() in FLEX_OPS:
            return False
        return node.target.name() not in CONTROL_FLOW or any(map(_needs_the_host, bodies_of(node)))
    if getattr(node.target, "overloadpacket", None) in STORAGE_OPS:
        return base_of(node.all_input_nodes[0]).op == "placeholder"
    if mutates(node):
        return node.target is not aten.copy_.default
    return getattr(node.target, "namespace", "aten") not in TRANSPARENT
