"""The deep Llama as an expert writes it in JAX: stacked weights, and a scan over the layers.

On a mesh it is FSDP by hand: weights and batch are split, and each layer gathers its weights.
"""

import os
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from deep_sizes import NEW_TOKENS, PROMPT_LENGTH, Size, parse
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax_workloads import Jax
from torch_backends import Step

IS_ON_MESH = "TORCH_TPU_MESH" in os.environ


def split(*axes: str | None) -> NamedSharding:
    return NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec(*axes))


def gathered(weights: Any) -> Any:
    return lax.with_sharding_constraint(weights, split()) if IS_ON_MESH else weights


def draw_weights(layers: int, size: Size) -> dict[str, Any]:
    rng = np.random.default_rng(0)

    def draw(*shape: int) -> Array:
        by_last_dim = split(*[None] * (len(shape) - 1), "data") if IS_ON_MESH else None
        return jax.device_put(rng.standard_normal(shape, np.float32) * 0.02, by_last_dim)

    wide, narrow, inner = size.width, size.width // size.heads * size.kv_heads, size.inner
    shapes = {"q": (wide, wide), "k": (wide, narrow), "v": (wide, narrow), "o": (wide, wide)}
    shapes |= {"gate": (wide, inner), "up": (wide, inner), "down": (inner, wide)}
    shapes |= {"norm1": (wide,), "norm2": (wide,)}
    blocks = {name: draw(layers, *shape) for name, shape in shapes.items()}
    return {"embed": draw(size.vocabulary, wide), "norm": draw(wide), "blocks": blocks}


def norm(x: Array, scale: Array) -> Array:
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * (1 + scale)


def rotate(x: Array, positions: Array) -> Array:
    head = x.shape[-1]
    angles = positions[:, None, None] * 10000 ** (-jnp.arange(0, head, 2) / head)
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def forward(size: Size, weights: Any, ids: Array, start: Any = 0, caches: Any = None) -> Any:
    """Returns the logits of one sequence, and the new caches."""
    head, positions = size.width // size.heads, start + jnp.arange(len(ids))

    def block(x: Array, layer: Any) -> Any:
        w, cache = gathered(layer[0]), layer[1]
        h = norm(x, w["norm1"])
        q, k, v = ((h @ w[name]).reshape(len(x), -1, head) for name in "qkv")
        q, k = rotate(q, positions), rotate(k, positions)
        if cache is not None:
            k = lax.dynamic_update_slice_in_dim(cache[0], k, start, 0)
            v = lax.dynamic_update_slice_in_dim(cache[1], v, start, 0)
            cache = k, v
        groups = q.reshape(len(x), size.kv_heads, -1, head)
        scores = jnp.einsum("qkgd,skd->kgqs", groups, k) * head**-0.5
        scores = jnp.where(jnp.arange(len(k)) <= positions[:, None], scores, -jnp.inf)
        x += jnp.einsum("kgqs,skd->qkgd", jax.nn.softmax(scores), v).reshape(x.shape) @ w["o"]
        h = norm(x, w["norm2"])
        return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"], cache

    embed = gathered(weights["embed"])
    x, caches = lax.scan(block, embed[ids], (weights["blocks"], caches))
    return norm(x, gathered(weights["norm"])) @ embed.T, caches


def train(size: Size, weights: Any, ids: np.ndarray) -> Step:
    optimizer = optax.adamw(1e-4)
    state = optimizer.init(weights)
    by_rows, kept = None, {}
    if IS_ON_MESH:
        state = jax.tree.map(lambda x: x if x.ndim else jax.device_put(x, split()), state)
        # Otherwise XLA would choose new shardings, and the second step would compile again.
        shardings = jax.tree.map(lambda x: x.sharding, (weights, state))
        by_rows, kept = split("data"), {"out_shardings": (*shardings, split())}

    def loss_of(weights: Any, ids: Array) -> Array:
        if ids.ndim == 2:
            return jax.vmap(partial(loss_of, weights))(ids).mean()
        logits = forward(size, weights, ids)[0]
        return optax.softmax_cross_entropy_with_integer_labels(logits[:-1], ids[1:]).mean()

    @partial(jax.jit, donate_argnums=(0, 1), **kept)
    def update(weights: Any, state: Any, ids: Array) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(weights, ids)
        changes, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, changes), state, loss

    def step(_: int) -> float:
        nonlocal weights, state
        batch = jax.device_put(ids, by_rows)
        weights, state, loss = jax.block_until_ready(update(weights, state, batch))
        return float(loss)

    return step


def decode(size: Size, weights: Any, prompt: np.ndarray) -> Step:
    @partial(jax.jit, donate_argnums=3)
    def next_token(weights: Any, ids: Array, start: int, caches: Any) -> Any:
        logits, caches = forward(size, weights, ids, start, caches)
        return logits[-1:].argmax(-1), caches

    layers = len(weights["blocks"]["q"])
    shape = layers, PROMPT_LENGTH + NEW_TOKENS, size.kv_heads, size.width // size.heads

    def step(_: int) -> list[int]:
        caches = tuple(jax.device_put(np.zeros(shape, np.float32)) for _ in "kv")
        ids, start, tokens = prompt, 0, []
        for _ in range(NEW_TOKENS):
            length = len(ids)
            ids, caches = next_token(weights, ids, start, caches)
            start += length
            tokens.append(int(np.asarray(ids)[0]))
        return tokens

    return step


class DeepJax(Jax):
    def prepare(self, name: str) -> Step:
        job, layers, size = parse(name)
        length = size.tokens if job == "train" else PROMPT_LENGTH
        shape = (size.batch, length) if size.batch > 1 else length
        ids = np.random.default_rng(0).integers(1, size.vocabulary, shape, np.int32)
        return {"train": train, "decode": decode}[job](size, draw_weights(layers, size), ids)

    def peak_device_bytes(self, step: Step) -> None:
        return None
