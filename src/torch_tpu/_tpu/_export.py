"""Exporting a model as StableHLO."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from torch_tpu import _C


class _HostDraws(TorchFunctionMode):
    """Detects random ops that use the CPU's default generator, or are passed a generator."""

    def __init__(self) -> None:
        super().__init__()
        self._state, self._names_generator = torch.get_rng_state(), False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("generator") is not None:
            self._names_generator = True
        return func(*args, **kwargs)

    def happened(self) -> bool:
        return self._names_generator or not self._state.equal(torch.get_rng_state())


def _text_of(call: Callable[..., Any], examples: list[torch.Tensor], names: list[str]) -> str:
    draws = _HostDraws()

    def watched(*placeholders: torch.Tensor) -> Any:
        # The extension turns torch function modes off while it traces, so turn them on again.
        with torch._C._EnableTorchFunction(), draws:
            return call(*placeholders)

    text = _C.export(watched, examples, names)
    # Some models draw a random number that only training uses. If a second trace gives the same
    # text, the random number has not reached the program.
    if draws.happened() and _C.export(watched, examples, names) != text:
        raise RuntimeError("it draws random numbers on the CPU, which would become constants")
    return text


def export_stablehlo(module_or_function: Callable[..., Any], example_args: Sequence[Any]) -> str:
    """Exports a module or a function as StableHLO text, for the examples' shapes and dtypes.

    Nothing runs, so the module and ``example_args`` may be on any device.

    The exported ``main`` takes the module's parameters, then its buffers, and then the tensors in
    ``example_args``. Each argument has a ``torch.name`` attribute, which is its name in the module,
    or ``"args.0"``, ``"args.1"`` and so on. ``main`` returns the result tensors, and then the new
    value of each argument that is updated in place.

    Example::

        text = torch.tpu.export_stablehlo(torch.nn.Linear(4, 2), [torch.empty(8, 4)])
    """
    weights: dict[str, torch.Tensor] = {}
    if isinstance(module_or_function, torch.nn.Module):
        weights.update(module_or_function.named_parameters())
        weights.update(module_or_function.named_buffers())
    arguments = (example_args,) if torch.is_tensor(example_args) else tuple(example_args)
    leaves, structure = tree_flatten(arguments)
    examples = [leaf for leaf in leaves if torch.is_tensor(leaf)]

    def call(*placeholders: torch.Tensor) -> list[torch.Tensor]:
        remaining = iter(placeholders)
        state = {name: next(remaining) for name in weights}
        filled = [next(remaining) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        args = tree_unflatten(filled, structure)
        if isinstance(module_or_function, torch.nn.Module):
            results = torch.func.functional_call(module_or_function, state, args)
        else:
            results = module_or_function(*args)
        return [leaf for leaf in tree_leaves(results) if torch.is_tensor(leaf)]

    names = [*weights, *(f"args.{position}" for position in range(len(examples)))]
    try:
        return _text_of(call, [*weights.values(), *examples], names)
    except RuntimeError as error:
        raise RuntimeError(f"cannot export this function: {error}") from None
