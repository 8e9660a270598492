"""Replaces the device's part of an ATen graph by one call."""

import operator
from collections import Counter
from typing import Any

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense
from torch.fx import Graph, GraphModule, Node
from torch.types import py_sym_types
from torch.utils._pytree import tree_leaves

from torch_tpu._compile._program import CONTROL_FLOW, Program, as_xla_control_flow

aten = torch.ops.aten

# These address a whole storage, and a program gets only the elements of its inputs.
STORAGE_OPS = {aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter}


def _value(node: Node) -> Any:
    return node.meta.get("val", node.meta.get("example_value"))


def _devices(node: Node) -> list[torch.device]:
    tensors = filter(torch.is_tensor, tree_leaves(_value(node)))
    return [tensor.device for tensor in tensors if tensor.device.type == "tpu"]


def is_on_device(node: Node) -> bool:
    return bool(_devices(node))


def _is_size(node: Node) -> bool:
    return type(_value(node)) in (int, torch.SymInt)


def _mutates(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return node.target is aten._unsafe_view.default or getattr(node.target, "is_view", False)


def _base(node: Node) -> Node:
    return _base(node.all_input_nodes[0]) if _is_view(node) else node


def _find_preamble(graph: Graph) -> set[Node]:
    """The inputs, and what the host computes from them."""
    preamble: set[Node] = set()
    for node in graph.nodes:
        is_assertion = _value(node) is None and any(map(is_on_device, node.all_input_nodes))
        is_hosts = not (is_on_device(node) or is_assertion or _mutates(node))
        is_ready = node.op == "call_function" and preamble.issuperset(node.all_input_nodes)
        if node.op in ("placeholder", "get_attr") or (is_hosts and is_ready):
            preamble.add(node)
    return preamble


def _find_aliases(graph: Graph, preamble: set[Node]) -> set[Node]:
    """The views among the outputs that a program could return only as copies."""
    outputs = graph.output_node().all_input_nodes
    sharers = Counter(map(_base, outputs))
    aliases = set()
    for node in filter(_is_view, outputs):
        value = _value(node)
        if _base(node) in preamble or sharers[_base(node)] > 1 or not is_dense(value):
            while _is_view(node):
                aliases.add(node)
                node = node.all_input_nodes[0]
    return aliases


def _is_opaque(node: Node) -> bool:
    """Whether it may run other people's Python, which can do something else at every call."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return node.target.name() not in CONTROL_FLOW
    return getattr(node.target, "namespace", "aten") not in ("aten", "prims", "torch_tpu")


def _can_fuse(module: GraphModule) -> bool:
    graph = module.graph
    parts = (part.graph for part in module.modules() if isinstance(part, GraphModule))
    if any(_is_opaque(node) for part in parts for node in part.nodes):
        return False
    if len({device for node in graph.nodes for device in _devices(node)}) != 1:
        return False
    for node in graph.nodes:
        is_plain = isinstance(_value(node), (torch.Tensor, int, float, *py_sym_types))
        if node.op == "placeholder" and node.users and not is_plain:
            return False
        is_storage_op = getattr(node.target, "overloadpacket", None) in STORAGE_OPS
        if is_storage_op and _base(node).op == "placeholder":
            return False
        if _mutates(node) and (node.target is not aten.copy_.default):
            return False
    return True


def _extract(module: GraphModule, body: list[Node], results: list[Node]) -> tuple[Program, Any]:
    """Returns the program, and the nodes whose values it takes."""
    graph, copies, inputs = Graph(), dict[Node, Node](), list[Node]()
    members = set(body)
    for source in dict.fromkeys(s for n in body for s in n.all_input_nodes if s not in members):
        if source.op == "get_attr" and not torch.is_tensor(_value(source)):
            copies[source] = graph.node_copy(source)  # The body of a loop or a branch.
        else:
            copies[source] = graph.placeholder(source.name)
            inputs.append(source)
    for node in body:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    device = next(device for node in body for device in _devices(node))
    # A program returns only tensors, so a size leaves it as the shape of an empty one.
    for node in filter(_is_size, results):
        copies[node] = graph.call_function(aten.empty, ([0, copies[node]],), {"device": device})
    graph.output([copies[node] for node in results])

    written = {_base(node.all_input_nodes[0]) for node in body if _mutates(node)}
    mutated = [position for position, node in enumerate(inputs) if node in written]
    return Program(GraphModule(module, graph), device, mutated), inputs


def fuse(module: GraphModule) -> GraphModule:
    """Leaves around the call what belongs to the host: sizes, CPU tensors and aliases."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    preamble = _find_preamble(graph)
    aliases = _find_aliases(graph, preamble)
    host_writes = [n for n in graph.nodes if _mutates(n) and not is_on_device(n)]
    outside = {*preamble, *host_writes, graph.output_node()}
    body = [node for node in graph.nodes if node not in outside]
    can_fuse = _can_fuse(module) and any(is_on_device(n) and n not in aliases for n in body)
    _relax_views(module)
    if not can_fuse:
        return module
    as_xla_control_flow(module)

    ending = [n for n in graph.nodes if n in aliases or (n in outside and n not in preamble)]
    needed = dict.fromkeys(source for node in ending for source in node.all_input_nodes)
    results = [node for node in needed if node not in outside and node not in aliases]
    program, inputs = _extract(module, body, results)

    outer, copies = Graph(), dict[Node, Node]()
    for node in filter(preamble.__contains__, graph.nodes):
        copies[node] = outer.node_copy(node, copies.__getitem__)
    call = outer.call_method("run", (outer.get_attr("program"), *map(copies.get, inputs)))
    for position, node in enumerate(results):
        copies[node] = outer.call_function(operator.getitem, (call, position))
        if _is_size(node):
            copies[node] = outer.call_method("size", (copies[node], 1))
    for node in ending:
        copies[node] = outer.node_copy(node, copies.__getitem__)
    module.program = program
    return GraphModule(module, outer)


def _relax_views(module: GraphModule) -> None:
    """Tracing guessed each result's strides. Where the device's differ, a view has to copy."""
    for node in module.graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    module.recompile()
