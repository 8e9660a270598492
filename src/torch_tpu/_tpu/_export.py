"""Exporting a model as StableHLO."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from torch_tpu import _C


class _HostDraws(TorchFunctionMode):
    """Notices whether its block draws from the CPU's generator, or from one that it names."""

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
        # A captured function starts with every such mode switched off.
        with torch._C._EnableTorchFunction(), draws:
            return call(*placeholders)

    text = _C.export(watched, examples, names)
    # Some models draw a number that only training uses. A second trace shows whether it matters.
    if draws.happened() and _C.export(watched, examples, names) != text:
        raise RuntimeError("it draws random numbers on the CPU, which would become constants")
    return text


def export_stablehlo(module_or_function: Callable[..., Any], example_args: Sequence[Any]) -> str:
    """Returns the text of a StableHLO module for arguments of these shapes and dtypes.

    Its `main` takes the parameters, the buffers, and then the tensors among the arguments. Each has
    a `torch.name` attribute: its name in the module, or "args.0" and so on. It returns the tensors
    among the results, and then the new value of each argument that is updated in place. Nothing
    runs, so the module and the examples may be on any device.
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
