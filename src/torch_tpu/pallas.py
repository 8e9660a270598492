"""Custom ops written in JAX, Pallas kernels included. JAX lowers them, and the device runs them."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import register_flash_attention_impl

from torch_tpu._in_place import in_place_op
from torch_tpu._jax import Target, jax, lower, types_of
from torch_tpu._stablehlo import Module, unpacked
from torch_tpu._transforms import apply_eagerly, is_transforming

__all__ = ["jax_op"]

_serial_numbers = itertools.count()


def _pullback(function: Callable[..., Any], is_inexact: Sequence[bool]) -> Callable[..., Any]:
    """Returns the backward pass of `function`.

    The backward pass takes the inputs and then the gradient of each result. It returns a gradient
    for each input that `is_inexact` marks as floating-point or complex.
    """

    def pull(*arrays: Any) -> list[Any]:
        inputs, grads = arrays[: len(is_inexact)], arrays[len(is_inexact) :]
        results, back = jax.vjp(lambda *args: jax.tree.leaves(function(*args)), *inputs)
        # JAX's complex gradients are the conjugates of PyTorch's.
        cotangents = [
            grad.conj()
            if jax.numpy.issubdtype(result.dtype, jax.numpy.inexact)
            else np.zeros(result.shape, jax.dtypes.float0)
            for result, grad in zip(results, grads, strict=True)
        ]
        return [grad.conj() for grad in itertools.compress(back(cotangents), is_inexact)]

    return pull


def _pushforward(function: Callable[..., Any], is_inexact: Sequence[bool]) -> Callable[..., Any]:
    """Returns the forward derivative of `function`.

    The derivative takes the inputs and then a tangent for each input that `is_inexact` marks. It
    returns a tangent for each floating-point or complex result.
    """

    def push(*arrays: Any) -> list[Any]:
        inputs, given = arrays[: len(is_inexact)], iter(arrays[len(is_inexact) :])
        tangents = tuple(
            next(given) if has_tangent else np.zeros(array.shape, jax.dtypes.float0)
            for array, has_tangent in zip(inputs, is_inexact, strict=True)
        )
        found = jax.tree.leaves(jax.jvp(function, inputs, tangents)[1])
        return [tangent for tangent in found if tangent.dtype != jax.dtypes.float0]

    return push


def _which_are_inexact(tensors: Sequence[Tensor]) -> tuple[bool, ...]:
    return tuple(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)


def _spread(tensors: Sequence[Tensor], has_one: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(tensors)
    return [next(remaining) if flag else None for flag in has_one]


def _define(function: Callable[..., Any], target: Target) -> Callable[..., Sequence[Tensor]]:
    lowered = functools.cache(lambda types: lower(function, types, target).module)
    # `derived(transform, option)` is the op of `transform(function, option)`.
    derived = functools.cache(
        lambda transform, option: _define(transform(function, option), target)
    )

    def module_for(tensors: list[Tensor]) -> Module:
        return lowered(types_of(tensors))

    def run(tensors: list[Tensor]) -> list[Tensor]:
        return module_for(tensors)(tensors)

    def infer(tensors: list[Tensor]) -> list[Tensor]:
        return [tensors[0].new_empty(shape, dtype=d) for shape, d in module_for(tensors).results]

    def save(ctx: Any, inputs: tuple[list[Tensor]], output: list[Tensor]) -> None:
        ctx.save_for_backward(*inputs[0])

    def gradients(ctx: Any, grads: Sequence[Tensor]) -> list[Tensor | None]:
        inputs = ctx.saved_tensors
        is_inexact = _which_are_inexact(inputs)
        return _spread(derived(_pullback, is_inexact)(*inputs, *grads), is_inexact)

    op = torch.library.custom_op(f"torch_tpu::jax_{next(_serial_numbers)}", run, mutates_args=())
    op.register_fake(infer)
    op.register_autograd(gradients, setup_context=save)

    class Transformable(torch.autograd.Function):
        @staticmethod
        def forward(*tensors: Tensor) -> tuple[Tensor, ...]:
            return tuple(op(list(tensors)))

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)
            ctx.is_result_inexact = _which_are_inexact(output)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> Any:
            return tuple(gradients(ctx, grads))

        @staticmethod
        def jvp(ctx: Any, *tangents: Tensor) -> Any:
            inputs = ctx.saved_tensors
            is_inexact = _which_are_inexact(inputs)
            given = itertools.compress(tangents, is_inexact)
            found = derived(_pushforward, is_inexact)(*inputs, *given)
            return tuple(_spread(found, ctx.is_result_inexact))

        @staticmethod
        def vmap(_: Any, in_dims: tuple[int | None, ...], *tensors: Tensor) -> Any:
            return tuple(derived(jax.vmap, in_dims)(*tensors)), 0

    def call(*tensors: Tensor) -> Any:
        return apply_eagerly(Transformable, *tensors) if is_transforming() else op(list(tensors))

    return call


def jax_op(
    function: Callable[..., Any],
    *,
    input_output_aliases: Mapping[int, int] | None = None,
    platform: str | None = None,
    device_kind: str | None = None,
) -> Callable[..., Any]:
    """Turns a JAX function of arrays into a differentiable function of "tpu" tensors.

    The new function returns a tensor, or a tuple if ``function`` has several results. JAX traces
    ``function`` once for each combination of shapes and dtypes, and supplies its gradient
    and what ``torch.func`` needs.

    ``input_output_aliases`` maps the position of an argument to that of a result, as in
    ``pallas_call``. The new function then writes that result into that argument, in place, and
    returns only the other results. It has no gradient.

    ``platform`` is the platform that JAX lowers for, ``"tpu"`` or ``"cpu"``. The default is the
    one that the device runs on. For ``"cpu"``, Pallas kernels are interpreted.

    ``device_kind`` is the chip that ``pltpu.get_tpu_info()`` describes, such as ``"TPU v5 lite"``.
    The default is the device's chip, or a v6e if the device is not a TPU.

    Example::

        softplus = jax_op(jax.nn.softplus)
        y = softplus(torch.randn(8, device="tpu"))
    """
    target = Target(platform, device_kind)
    if aliases := dict(input_output_aliases or {}):
        lowered = functools.cache(lambda types: lower(function, types, target, aliases=aliases))
        return in_place_op(lambda tensors: lowered(types_of(tensors)).module, aliases)
    op = _define(function, target)

    def call(*tensors: Tensor) -> Any:
        return unpacked(op(*tensors))

    return call


def _use_splash_attention() -> Any:
    from torch_tpu import _splash  # JAX takes a while to import the kernel.

    kernels = {flag: functools.partial(_splash.kernel, is_causal=flag) for flag in (False, True)}
    return _splash.Override({flag: jax_op(kernel) for flag, kernel in kernels.items()})


register_flash_attention_impl("splash", register_fn=_use_splash_attention)
