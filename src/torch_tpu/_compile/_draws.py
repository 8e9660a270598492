"""Keeps the CPU's random ops whose results go unused.

AOTAutograd would delete them, and every later draw would then differ from that of eager code.
"""

import torch
from torch.fx import GraphModule, Node

from torch_tpu._compile._nodes import is_on_device, value_of


def _draws_on_host(node: Node) -> bool:
    if not node.op.startswith("call_") or not torch.is_tensor(value_of(node)) or is_on_device(node):
        return False
    # Dynamo's graph has Python's functions and methods, which are named as their ATen ops are.
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return False
    tags = {tag for overload in packet.overloads() for tag in getattr(packet, overload).tags}
    return torch.Tag.nondeterministic_seeded in tags


def keep_host_draws(module: GraphModule) -> int:
    """Appends an empty output that depends on each draw, and returns how many it appended."""
    graph = module.graph
    draws = list(filter(_draws_on_host, graph.nodes))
    if draws:
        output = graph.output_node()
        with graph.inserting_before(output):
            anchors = [graph.call_method("new_empty", (draw, 0)) for draw in draws]
        (results,) = output.args
        assert isinstance(results, tuple | list)
        output.args = ((*results, *anchors),)
        module.recompile()
    return len(draws)
