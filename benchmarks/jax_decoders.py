"""Language models with a static cache, written by hand for JAX. Each returns the next logits."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax_models import Weights, attend, linear, normalize

CACHE_LENGTH = 64
HEAD_WIDTH = 64
# Per layer: the keys and the values, as [batch, head, position, width].
Cache = list[list[Array]]


def split_heads(x: Array) -> Array:
    return x.reshape(*x.shape[:2], -1, HEAD_WIDTH).swapaxes(1, 2)


def attend_cached(q: Array, k: Array, v: Array, cached: list[Array], start: Array) -> Array:
    """Writes the new keys and values into `cached`."""
    cached[0] = lax.dynamic_update_slice_in_dim(cached[0], k, start, 2)
    cached[1] = lax.dynamic_update_slice_in_dim(cached[1], v, start, 2)
    batch, _, length, _ = q.shape
    mask = jnp.arange(CACHE_LENGTH) <= start + jnp.arange(length)[:, None]
    return attend(q, cached[0], cached[1], mask).swapaxes(1, 2).reshape(batch, length, -1)


def rms_norm(w: Weights, name: str, x: Array) -> Array:
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w[f"{name}.weight"]


def rotate(x: Array, start: Array) -> Array:
    positions = start + jnp.arange(x.shape[2])
    angles = positions[:, None] * 1e4 ** (-jnp.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def llama(w: Weights, cache: Cache, ids: Array, start: Array) -> Array:
    x = w["model.embed_tokens.weight"][ids]
    for i, cached in enumerate(cache):
        layer = f"model.layers.{i}"
        h = rms_norm(w, f"{layer}.input_layernorm", x)
        q, k, v = (split_heads(linear(w, f"{layer}.self_attn.{n}_proj", h)) for n in "qkv")
        attended = attend_cached(rotate(q, start), rotate(k, start), v, cached, start)
        x += linear(w, f"{layer}.self_attn.o_proj", attended)
        h = rms_norm(w, f"{layer}.post_attention_layernorm", x)
        gate, up = (linear(w, f"{layer}.mlp.{n}_proj", h) for n in ("gate", "up"))
        x += linear(w, f"{layer}.mlp.down_proj", jax.nn.silu(gate) * up)
    return linear(w, "lm_head", rms_norm(w, "model.norm", x[:, -1]))


def affine(w: Weights, name: str, x: Array) -> Array:
    return x @ w[f"{name}.weight"] + w[f"{name}.bias"]


def gpt2(w: Weights, cache: Cache, ids: Array, start: Array) -> Array:
    positions = lax.dynamic_slice_in_dim(w["transformer.wpe.weight"], start, ids.shape[1])
    x = w["transformer.wte.weight"][ids] + positions
    for i, cached in enumerate(cache):
        layer = f"transformer.h.{i}"
        qkv = affine(w, f"{layer}.attn.c_attn", normalize(w, f"{layer}.ln_1", x))
        q, k, v = map(split_heads, jnp.split(qkv, 3, -1))
        x += affine(w, f"{layer}.attn.c_proj", attend_cached(q, k, v, cached, start))
        hidden = affine(w, f"{layer}.mlp.c_fc", normalize(w, f"{layer}.ln_2", x))
        x += affine(w, f"{layer}.mlp.c_proj", jax.nn.gelu(hidden))
    return linear(w, "transformer.wte", normalize(w, "transformer.ln_f", x[:, -1]))
