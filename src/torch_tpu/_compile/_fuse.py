"""Replaces the device's ops in an ATen graph by one call of a `Program`.

If an op in the middle has to run on the host, the graph is split there into several programs.
"""

import operator
from collections import Counter
from typing import Any

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense
from torch.fx import Graph, GraphModule, Node
from torch.fx.passes.split_module import split_module
from torch.types import py_sym_types

from torch_tpu._compile._nodes import (
    FLEX_OPS,
    base_of,
    bodies_of,
    devices_of,
    is_arithmetic,
    is_on_device,
    is_opaque,
    is_size,
    is_view,
    makes_host_tensor,
    mutates,
    value_of,
)
from torch_tpu._compile._program import Program, as_xla_control_flow
from torch_tpu._flex._mods import move_constants_to_host

aten = torch.ops.aten


def _find_preamble(graph: Graph) -> set[Node]:
    """Returns the graph's inputs, and the nodes that the host can compute from them up front."""
    preamble: set[Node] = set()
    for node in graph.nodes:
        is_assertion = value_of(node) is None and any(map(is_on_device, node.all_input_nodes))
        is_hosts = not (is_on_device(node) or is_assertion or mutates(node))
        is_ready = node.op == "call_function" and preamble.issuperset(node.all_input_nodes)
        if node.op in ("placeholder", "get_attr") or (is_hosts and is_ready):
            preamble.add(node)
    return preamble


def _find_aliases(graph: Graph, preamble: set[Node]) -> set[Node]:
    """Returns the output views that the host must make, because a program would return copies."""
    outputs = graph.output_node().all_input_nodes
    sharers = Counter(map(base_of, outputs))
    aliases = set()
    for node in filter(is_view, outputs):
        value = value_of(node)
        if base_of(node) in preamble or sharers[base_of(node)] > 1 or not is_dense(value):
            while is_view(node):
                aliases.add(node)
                node = node.all_input_nodes[0]
    return aliases


def _find_arithmetic(graph: Graph, preamble: set[Node]) -> set[Node]:
    """Returns the Python arithmetic behind the scalar outputs, which the host does afterwards."""
    found = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in found:
            found.update(filter(is_arithmetic, node.all_input_nodes))
    return found - preamble - {graph.output_node()}


def _find_dividers(graph: Graph) -> set[Node]:
    """Returns the nodes that must run outside any program, and so divide the graph.

    A program is traced once and then replayed. A host op within it would never run again, and
    its first result would become a constant.
    """
    preamble = _find_preamble(graph)
    host_ops = {node for node in graph.nodes if makes_host_tensor(node) and not mutates(node)}
    return (host_ops - preamble) | set(filter(is_opaque, graph.nodes))


def _can_fuse(graph: Graph) -> bool:
    if _find_dividers(graph):
        return False
    if len({device for node in graph.nodes for device in devices_of(node)}) != 1:
        return False
    inputs = [node for node in graph.find_nodes(op="placeholder") if node.users]
    plain = (torch.Tensor, int, float, *py_sym_types)
    return all(isinstance(value_of(node), plain) for node in inputs)


def _extract(module: GraphModule, body: list[Node], results: list[Node]) -> tuple[Program, Any]:
    """Builds a program from the nodes in `body`. Also returns the nodes that are its inputs."""
    graph, copies, inputs = Graph(), dict[Node, Node](), list[Node]()
    members = set(body)
    for source in dict.fromkeys(s for n in body for s in n.all_input_nodes if s not in members):
        if source.op == "get_attr" and not torch.is_tensor(value_of(source)):
            copies[source] = graph.node_copy(source)  # The body of a loop or a branch.
        else:
            copies[source] = graph.placeholder(source.name)
            inputs.append(source)
    for node in body:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    device = next(device for node in body for device in devices_of(node))
    # A program can return only tensors, so it returns a size as the shape of an empty tensor.
    for node in filter(is_size, results):
        copies[node] = graph.call_function(aten.empty, ([0, copies[node]],), {"device": device})
    graph.output([copies[node] for node in results])

    written = {base_of(node.all_input_nodes[0]) for node in body if mutates(node)}
    mutated = [position for position, node in enumerate(inputs) if node in written]
    return Program(GraphModule(module, graph), device, mutated), inputs


def _fuse_whole(module: GraphModule) -> GraphModule:
    """Makes one program of an undivided graph. Sizes, CPU tensors and aliases stay outside."""
    graph = module.graph
    preamble = _find_preamble(graph)
    derived = _find_aliases(graph, preamble) | _find_arithmetic(graph, preamble)
    host_writes = [n for n in graph.nodes if mutates(n) and not is_on_device(n)]
    outside = {*preamble, *host_writes, graph.output_node()}
    body = [node for node in graph.nodes if node not in outside]
    can_fuse = _can_fuse(graph) and any(is_on_device(n) and n not in derived for n in body)
    _relax_views(module)
    if not can_fuse:
        return module
    as_xla_control_flow(module)

    ending = [n for n in graph.nodes if n in derived or (n in outside and n not in preamble)]
    needed = dict.fromkeys(source for node in ending for source in node.all_input_nodes)
    results = [node for node in needed if node not in outside and node not in derived]
    program, inputs = _extract(module, body, results)

    outer, copies = Graph(), dict[Node, Node]()
    for node in filter(preamble.__contains__, graph.nodes):
        copies[node] = outer.node_copy(node, copies.__getitem__)
    call = outer.call_method("run", (outer.get_attr("program"), *map(copies.get, inputs)))
    for position, node in enumerate(results):
        copies[node] = outer.call_function(operator.getitem, (call, position))
        if is_size(node):
            copies[node] = outer.call_method("size", (copies[node], 1))
    for node in ending:
        copies[node] = outer.node_copy(node, copies.__getitem__)
    module.program = program
    return GraphModule(module, outer)


def _relax_views(module: GraphModule) -> None:
    """Turns `view` into `reshape`, since the real strides may differ from the traced ones."""
    for node in module.graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    module.recompile()


def _drop_metadata_checks(root: GraphModule) -> None:
    """Removes the checks of a tensor's device, which fail once a CPU operand has been uploaded."""
    check = aten._assert_tensor_metadata.default
    for module in root.modules():
        if isinstance(module, GraphModule):
            for node in module.graph.find_nodes(op="call_function", target=check):
                module.graph.erase_node(node)
            module.recompile()


def _drop_longest_lengths(module: GraphModule) -> None:
    """Sets `varlen_attn`'s unused `max_q` and `max_k` to 0, or each value would be lowered anew."""
    for node in module.graph.nodes:
        if getattr(node.target, "namespace", None) == "torch_attn":
            for position, argument in enumerate(node.target._schema.arguments):
                if argument.name in ("max_q", "max_k"):
                    node.update_arg(position, 0)
    module.recompile()


def _prepare_flex_functions(module: GraphModule) -> None:
    for node in module.graph.nodes:
        if (
            isinstance(node.target, torch._ops.HigherOrderOperator)
            and node.target.name() in FLEX_OPS
        ):
            for body in bodies_of(node):
                move_constants_to_host(body)


def _assign_segments(graph: Graph, dividers: set[Node]) -> dict[Node, int]:
    """Returns each node's segment. Runs of dividers are odd segments, and the other runs even."""
    segments: dict[Node, int] = {}
    segment = 0
    for node in graph.nodes:
        if node.target is operator.getitem and node.all_input_nodes[0].op == "call_function":
            segments[node] = segments[node.all_input_nodes[0]]
        else:
            if (segment % 2 == 1) != (node in dividers):
                segment += 1
            segments[node] = segment
    return segments


def fuse(module: GraphModule) -> GraphModule:
    _drop_metadata_checks(module)
    _drop_longest_lengths(module)
    _prepare_flex_functions(module)
    dividers = _find_dividers(module.graph)
    if not dividers:
        return _fuse_whole(module)
    segments = _assign_segments(module.graph, dividers)
    parts = split_module(module, module, segments.__getitem__, keep_original_order=True)
    for node in (node for node in parts.graph.nodes if node.op == "call_module"):
        setattr(parts, node.target, _fuse_whole(getattr(parts, node.target)))
    return parts
