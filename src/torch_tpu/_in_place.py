"""Custom ops that write some results of a StableHLO module into their arguments."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tpu._stablehlo import Module, unpacked
from torch_tpu._transforms import is_transforming

_serial_numbers = itertools.count()


def in_place_op(
    module_for: Callable[[Sequence[Tensor]], Module], aliases: Mapping[int, int]
) -> Callable[..., Any]:
    """`module_for` returns the module for a call's arguments, which must have these `aliases`."""
    pairs = dict(aliases)

    def run(tensors: list[Tensor]) -> list[Tensor]:
        return module_for(tensors)(tensors)

    def infer(tensors: list[Tensor]) -> list[Tensor]:
        module = module_for(tensors)
        module.check(tensors)
        return [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in module.results]

    name = f"torch_tpu::update_{next(_serial_numbers)}"
    functional = torch.library.custom_op(name, run, mutates_args=())
    functional.register_fake(infer)

    def call(*tensors: Tensor) -> Any:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise RuntimeError(
                "an op with input_output_aliases has no derivative, but an argument requires grad. "
                "Call the op under torch.no_grad()"
            )
        if is_transforming():
            raise RuntimeError("torch.func cannot transform an op with input_output_aliases")
        if not torch.compiler.is_compiling():
            results = module_for(tensors).update(tensors)
            # Autograd must notice if it has saved one of the old values.
            torch.autograd.graph.increment_version([tensors[argument] for argument in pairs])
            return unpacked(results)
        # AOTAutograd would clone the arguments of a custom op that mutates them. A copy at the end
        # of a graph becomes an update in place, like that of any ATen op.
        results = functional(list(tensors))
        for argument, result in pairs.items():
            tensors[argument].copy_(results[result])
        return unpacked([result for i, result in enumerate(results) if i not in pairs.values()])

    return call
