"""Keeps random ops on the CPU in the graph, even if their results are unused.

AOTAutograd would delete such an op. The CPU's generator would then not advance, and every later
random number would differ from eager code's.
"""

import torch
from torch.fx import GraphModule, Node

from torch_tpu._compile._nodes import is_on_device, value_of


def _draws_on_host(node: Node) -> bool:
    if not node.op.startswith("call_") or not torch.is_tensor(value_of(node)) or is_on_device(node):
        return False
    # Dynamo's graph calls Python functions and methods, so we find the ATen op by the same name.
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return False
    tags = {tag for overload in packet.overloads() for tag in getattr(packet, overload).tags}
    return torch.Tag.nondeterministic_seeded in tags


def keep_host_draws(module: GraphModule) -> int:
    """Adds an empty output that depends on each random op, and returns how many it added."""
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
