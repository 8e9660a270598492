"""Records a whole FX graph on the tape as a single op."""

import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from torch_tpu import _C

Body = Callable[..., Any]
LIBRARIES = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/"


def _cond(condition: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Any:
    if not (_C.is_tracing() and torch.is_tensor(condition)):
        return (if_true if condition else if_false)(*operands)
    return _C.branch(condition, lambda: if_true(*operands), lambda: if_false(*operands))


def _while_loop(condition: Body, body: Body, state: Sequence[Any], extras: Sequence[Any]) -> Any:
    if not _C.is_tracing():
        return torch.ops.higher_order.while_loop(condition, body, state, extras)
    return _C.loop(list(state), lambda *s: condition(*s, *extras), lambda *s: body(*s, *extras))


CONTROL_FLOW = {"cond": _cond, "while_loop": _while_loop}


def as_xla_control_flow(root: GraphModule) -> None:
    for module in root.modules():
        if isinstance(module, GraphModule):
            for node in module.graph.nodes:
                if isinstance(node.target, torch._ops.HigherOrderOperator):
                    node.target = CONTROL_FLOW.get(node.target.name(), node.target)
            module.recompile()


class _LineNamer(Interpreter):
    """Adds the user's line to an error, because a traceback would show only generated code."""

    def run_node(self, node: Node) -> Any:
        try:
            return super().run_node(node)
        except Exception as error:
            frames = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
            own = [frame for frame in frames if not frame[0].startswith(LIBRARIES)]
            if own and error.args:
                error.args = (f"{error.args[0]} (at {':'.join(own[-1])})", *error.args[1:])
            raise


def _run(module: GraphModule, arguments: Sequence[Any]) -> Any:
    interpreter = _LineNamer(module)
    interpreter.extra_traceback = False
    return interpreter.run(*arguments)


def _capture(
    module: GraphModule, places: Sequence[Sequence[int]], reduces_overhead: bool
) -> _C.Function:
    def body(*groups: list[Any]) -> list[Any]:
        arguments: dict[int, Any] = {}
        for positions, group in zip(places, groups, strict=True):
            arguments.update(zip(positions, group, strict=True))
        results = _run(module, [arguments[position] for position in sorted(arguments)])
        if not all(result is None or torch.is_tensor(result) for result in results):
            raise TypeError("one of its results is a number")
        return [*results, *groups[1]]

    return _C.Function(body, reduces_overhead)


def _as_normal(tensor: Tensor) -> Tensor:
    """Rounds a subnormal scalar up to the smallest normal float, as our eager ops do.

    Dynamo passes a Python float that changes between calls as a CPU tensor without dimensions.
    The device would flush a subnormal value in that tensor to zero.
    """
    if tensor.dim() > 0 or tensor.dtype not in (torch.float32, torch.bfloat16, torch.float64):
        return tensor
    least = torch.finfo(tensor.dtype).tiny
    return tensor.sign() * least if 0 < abs(tensor.item()) < least else tensor


class Program(torch.nn.Module):
    """A graph on one device, lowered once for each combination of shapes and scalar arguments."""

    def __init__(self, module: GraphModule, device: torch.device, mutated: list[int]) -> None:
        super().__init__()
        self.module, self.device, self.mutated = module, device, mutated
        self.function: _C.Function | None = None
        # Whether to spend compile time on larger blocks, which take fewer launches.
        self.reduces_overhead = False

    def run(self, *arguments: Any) -> Sequence[Tensor]:
        if self.function is None:
            self._sort_arguments(arguments)
        assert self.function is not None
        # CPU tensors, such as an optimizer's step count, are uploaded as inputs. As constants they
        # would cause a compilation for every new value.
        inputs = [arguments[i] for i in self.resident]
        inputs += [_as_normal(arguments[i]).to(self.device) for i in self.uploaded]
        mutated = [arguments[i] for i in self.mutated]

        with torch.accelerator.device_index(self.device.index):
            results = self.function(inputs, mutated, [arguments[i] for i in self.scalars])
        if isinstance(results, str):
            reason, results = results, _run(self.module, arguments)
            warnings.warn(f"torch_tpu: a compiled graph runs op by op: {reason}", stacklevel=1)
        return results

    def _sort_arguments(self, arguments: Sequence[Any]) -> None:
        others = [i for i in range(len(arguments)) if i not in self.mutated]
        tensors = [i for i in others if torch.is_tensor(arguments[i])]
        self.scalars = [i for i in others if not torch.is_tensor(arguments[i])]
        self.uploaded = [i for i in tensors if arguments[i].is_cpu]
        self.resident = [i for i in tensors if not arguments[i].is_cpu]
        places = self.resident + self.uploaded, self.mutated, self.scalars
        self.function = _capture(self.module, places, self.reduces_overhead)
