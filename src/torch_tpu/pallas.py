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


def _define(function: Callable[..., Any], target: Target) -> Callable[..., list[Tensor]]:
    lowered = functools.cache(lambda types: lower(function, types, target).module)
    pullback = functools.cache(lambda is_inexact: _define(_pullback(function, is_inexact), target))

    def module_for(tensors: list[Tensor]) -> Module:
        return lowered(types_of(tensors))

    def run(tensors: list[Tensor]) -> list[Tensor]:
        return module_for(tensors)(tensors)

    def infer(tensors: list[Tensor]) -> list[Tensor]:
        return [tensors[0].new_empty(shape, dtype=d) for shape, d in module_for(tensors).results]

    def save(ctx: Any, inputs: tuple[list[Tensor]], output: list[Tensor]) -> None:
        ctx.save_for_backward(*inputs[0])

    def backward(ctx: Any, grads: list[Tensor]) -> list[Tensor | None]:
        inputs = ctx.saved_tensors
        is_inexact = tuple(t.is_floating_point() or t.is_complex() for t in inputs)
        found = iter(pullback(is_inexact)([*inputs, *grads]))
        return [next(found) if has_gradient else None for has_gradient in is_inexact]

    op = torch.library.custom_op(f"torch_tpu::jax_{next(_serial_numbers)}", run, mutates_args=())
    op.register_fake(infer)
    op.register_autograd(backward, setup_context=save)
    return op


def jax_op(
    function: Callable[..., Any],
    *,
    input_output_aliases: Mapping[int, int] | None = None,
    platform: str | None = None,
    device_kind: str | None = None,
) -> Callable[..., Any]:
    """Turns a JAX function of arrays into a differentiable function of "tpu" tensors.

    The new function returns a tensor, or a tuple if ``function`` has several results. JAX traces
    ``function`` once for each combination of shapes and dtypes, and supplies its gradient.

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
        return unpacked(op(list(tensors)))

    return call


def _use_splash_attention() -> Any:
    from torch_tpu import _splash  # JAX takes a while to import the kernel.

    kernels = {flag: functools.partial(_splash.kernel, is_causal=flag) for flag in (False, True)}
    return _splash.Override({flag: jax_op(kernel) for flag, kernel in kernels.items()})


register_flash_attention_impl("splash", register_fn=_use_splash_attention)
