"""Causal flash attention as a Pallas kernel, called from PyTorch.

On a TPU, Mosaic compiles the kernel. On XLA's CPU plugin, Pallas interprets it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax import Array, lax
from jax.experimental import pallas as pl

from torch_tpu.pallas import jax_op

BLOCK = 128
product = partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)


def kernel(queries: Any, keys: Any, values: Any, out: Any) -> None:
    """Attends from one block of queries to one block of keys at a time, with a running softmax."""
    block = pl.program_id(1)
    rows, width = queries.shape
    lead = lax.broadcasted_iota(jnp.int32, (rows, rows), 1) - lax.broadcasted_iota(
        jnp.int32, (rows, rows), 0
    )

    def visit(earlier: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, mixed = state
        span = pl.ds(pl.multiple_of(earlier * rows, rows), rows)
        scores = product("qd,kd->qk", queries[...], keys[span, :]) * width**-0.5
        scores = jnp.where(lead <= (block - earlier) * rows, scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(1, keepdims=True))
        weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        mixed = fade * mixed + product("qk,kd->qd", weights.astype(values.dtype), values[span, :])
        return new_peak, fade * total + weights.sum(1, keepdims=True), mixed

    start = jnp.full((rows, 1), -jnp.inf), jnp.zeros((rows, 1)), jnp.zeros((rows, width))
    _, total, mixed = lax.fori_loop(0, block + 1, visit, start)
    out[...] = (mixed / total).astype(out.dtype)


def plain_attention(q: Array, k: Array, v: Array) -> Array:
    scores = product("hqd,hkd->hqk", q, k) * q.shape[-1] ** -0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -jnp.inf))
    return product("hqk,hkd->hqd", weights, v).astype(q.dtype)


def flash_attention(platform: str) -> Callable[..., torch.Tensor]:
    """Returns a function of queries, keys and values, each of the shape [head, position, width]."""

    @jax.custom_vjp
    def attend(q: Array, k: Array, v: Array) -> Array:
        heads, length, width = q.shape
        if length % BLOCK != 0:
            raise ValueError(f"the length must be a multiple of {BLOCK}, but is {length}")
        one_block = pl.BlockSpec((None, BLOCK, width), lambda head, block: (head, block, 0))
        whole_head = pl.BlockSpec((None, length, width), lambda head, block: (head, 0, 0))
        return pl.pallas_call(
            kernel,
            out_shape=jax.ShapeDtypeStruct(q.shape, q.dtype),
            grid=(heads, length // BLOCK),
            in_specs=[one_block, whole_head, whole_head],
            out_specs=one_block,
            interpret=platform == "cpu",
        )(q, k, v)

    # To keep the example short, the backward pass is plain JAX.
    attend.defvjp(
        lambda *inputs: (attend(*inputs), inputs),
        lambda inputs, grad: jax.vjp(plain_attention, *inputs)[1](grad),
    )
    return jax_op(attend, platform=platform)


def main() -> None:
    attention = flash_attention("cpu" if "CPU plugin" in torch.tpu.get_device_name() else "tpu")
    q, k, v = torch.randn(3, 4, 256, 128, device="tpu")
    error = attention(q, k, v) - F.scaled_dot_product_attention(q, k, v, is_causal=True)
    print(f"largest difference from PyTorch's attention: {error.abs().max().item():.1e}")


if __name__ == "__main__":
    main()
