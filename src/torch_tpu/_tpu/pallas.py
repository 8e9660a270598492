"""The module ``torch.tpu.pallas``, for code that was written for Google's TorchTPU."""

import functools
import inspect
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef

from torch_tpu._jax import Lowered, Target, jax, lower, types_of
from torch_tpu._stablehlo import Type

__all__ = ["jax_op"]


def _torch_annotation(annotation: Any) -> Any:
    """Returns the annotation with JAX's types replaced by PyTorch's."""
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return typing.Union[tuple(map(_torch_annotation, members))]  # noqa: UP007
    if origin is tuple and members[-1] is not Ellipsis:
        return types.GenericAlias(tuple, tuple(map(_torch_annotation, members)))
    if origin in (tuple, list, Sequence):
        return types.GenericAlias(list, _torch_annotation(members[0]))
    return {jax.Array: Tensor, np.dtype: torch.dtype}.get(annotation, annotation)


def _torch_signature(function: Callable[..., Any]) -> inspect.Signature:
    signature = inspect.signature(function, eval_str=True)
    unwrapped = inspect.unwrap(function)
    bound = unwrapped.keywords if isinstance(unwrapped, functools.partial) else {}
    parameters = [
        parameter.replace(annotation=_torch_annotation(parameter.annotation))
        for parameter in signature.parameters.values()
        if parameter.name not in bound
    ]
    results = _torch_annotation(signature.return_annotation)
    return inspect.Signature(parameters, return_annotation=results)


def _static(value: Any) -> Any:
    """Returns an argument that is not a tensor as a plain value for JAX."""
    if isinstance(value, torch.dtype):
        return jax.numpy.dtype(str(value).removeprefix("torch."))
    if isinstance(value, torch.SymInt):
        return int(value)
    return tuple(map(_static, value)) if isinstance(value, list) else value


def _define(name: str, function: Callable[..., Any], donate_argnums: Sequence[int]) -> CustomOpDef:
    signature = _torch_signature(function)
    for position in donate_argnums:
        if not 0 <= position < len(signature.parameters):
            raise ValueError(
                f"{name} has {len(signature.parameters)} arguments, so it cannot donate {position}"
            )
    returns_list = typing.get_origin(signature.return_annotation) is list

    @functools.cache
    def lowered(
        tree: Any,
        constants: tuple[Any, ...],
        array_types: tuple[Type, ...],
        donated: tuple[int, ...],
    ) -> Lowered:
        def of_arrays(*arrays: Any) -> Any:
            remaining = iter(arrays)
            leaves = [next(remaining) if value is Tensor else value for value in constants]
            args, kwargs = tree.unflatten(leaves)
            return function(*args, **kwargs)

        return lower(of_arrays, array_types, Target(), donated)

    def prepare(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Lowered, list[Tensor]]:
        arguments = [*map(_static, args)], {key: _static(value) for key, value in kwargs.items()}
        leaves, tree = jax.tree.flatten(arguments)
        tensors = [leaf for leaf in leaves if torch.is_tensor(leaf)]
        if not tensors:
            raise TypeError(f"{name} needs at least one tensor, which tells it the device")
        # The class Tensor marks the place of each tensor among the constants.
        constants = tuple(Tensor if torch.is_tensor(leaf) else leaf for leaf in leaves)
        given_up = jax.tree.leaves([arg for i, arg in enumerate(args) if i in donate_argnums])
        donated = tuple(i for i, tensor in enumerate(tensors) if id(tensor) in map(id, given_up))
        return lowered(tree, constants, types_of(tensors), donated), tensors

    def packed(result_tree: Any, tensors: list[Tensor]) -> Any:
        return tensors if returns_list else result_tree.unflatten(tensors)

    def run(*args: Any, **kwargs: Any) -> Any:
        (module, result_tree), tensors = prepare(args, kwargs)
        return packed(result_tree, module(tensors))

    def infer(*args: Any, **kwargs: Any) -> Any:
        (module, result_tree), tensors = prepare(args, kwargs)
        results = [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in module.results]
        return packed(result_tree, results)

    run.__signature__ = signature  # type: ignore[attr-defined]
    op = torch.library.custom_op(name, run, mutates_args=())
    op.register_fake(infer)
    return op


def jax_op(
    name: str,
    fn: Callable[..., Any] | None = None,
    /,
    *,
    donate_argnums: Sequence[int] | None = None,
    mesh: Any = None,
    input_partition_specs: Any = None,
    output_partition_specs: Any = None,
) -> Any:
    """Registers a JAX function as the custom op ``name``, which has the form ``"namespace::op"``.

    Without ``fn``, this returns a decorator. The function's annotations give the op's schema: a
    ``jax.Array`` is a tensor, and any other argument is a constant for which JAX traces again.
    The op is a ``torch.library.custom_op``, so its ``register_autograd`` can add a derivative.

    A result may reuse the memory of an argument in ``donate_argnums`` that has its shape and dtype.
    That happens if eager code then drops the argument, as in ``cache = op(cache)``.
    Otherwise the argument keeps its values.

    Kernels that span several chips, with ``mesh`` and the partition specs, are not supported.
    """
    if any(value is not None for value in (mesh, input_partition_specs, output_partition_specs)):
        raise NotImplementedError(
            f"{name}: jax_op runs on one chip, so it takes no mesh or partition specs. "
            "Call the op on each rank's shard, and communicate with torch.distributed"
        )
    if name.count("::") != 1:
        raise ValueError(f'expected a name of the form "namespace::op", but got {name!r}')

    def register(function: Callable[..., Any]) -> CustomOpDef:
        return _define(name, function, donate_argnums or ())

    return register if fn is None else register(fn)
