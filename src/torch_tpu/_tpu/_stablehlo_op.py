"""Custom ops written in StableHLO."""

import itertools
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch._library.custom_ops import CustomOpDef

from torch_tpu._in_place import in_place_op
from torch_tpu._stablehlo import Module, unpacked
from torch_tpu._transforms import has_tangent

_serial_numbers = itertools.count()


class _StablehloOp(CustomOpDef):
    """PyTorch would drop a custom op's tangents in silence, and so return a derivative of zero."""

    def __call__(self, *tensors: Any, **named: Any) -> Any:
        if any(map(has_tangent, (*tensors, *named.values()))):
            raise NotImplementedError(
                "a StableHLO op has no forward derivative. Wrap it in a torch.autograd.Function "
                "that has a `jvp`"
            )
        return super().__call__(*tensors, **named)  # type: ignore[no-untyped-call]


def stablehlo_op(text: str, *, input_output_aliases: Mapping[int, int] | None = None) -> Any:
    """Turns the text of a StableHLO module into an op on "tpu" tensors.

    The op calls the module's ``main``, and takes tensors of exactly the shapes and dtypes that
    ``main`` declares. It returns a tensor, or a tuple if ``main`` has several results.

    The op is a ``torch.library.custom_op``, so its ``register_autograd`` can add a derivative.

    ``input_output_aliases`` maps the position of an argument to that of a result. The op then
    writes that result into that argument, in place, and returns only the other results. Such an op
    is a plain function, and has no derivative.
    """
    module = Module(text, aliases=input_output_aliases)
    if not (module.arguments and module.results):
        raise ValueError("`main` must take at least one tensor, and return at least one")
    if input_output_aliases:
        return in_place_op(lambda _: module, input_output_aliases)

    def run(*tensors: Tensor) -> Any:
        return unpacked(module(tensors))

    def infer(*tensors: Tensor) -> Any:
        module.check(tensors)
        return unpacked([tensors[0].new_empty(shape, dtype=d) for shape, d in module.results])

    arguments = ", ".join(f"Tensor arg{position}" for position in range(len(module.arguments)))
    schema = f"({arguments}) -> ({', '.join(['Tensor'] * len(module.results))})"
    op = _StablehloOp("torch_tpu", f"stablehlo_{next(_serial_numbers)}", schema, run)
    op.register_kernel(None, run)
    op.register_fake(infer)
    return op
