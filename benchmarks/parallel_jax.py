"""The steps of parallel_torch.py in JAX: a scan over stacked layers, and collectives by hand."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from deep_sizes import Size
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as Spec
from parallel_torch import RATE

AXIS = "ranks"
BY_COLUMN, BY_ROW = ("q", "k", "v", "gate", "up"), ("o", "down")


def weights_of(model: Any) -> dict[str, Any]:
    def to_numpy(tensor: torch.Tensor) -> np.ndarray:
        return tensor.detach().float().numpy().astype(jnp.bfloat16)

    layers = [dict(layer.named_parameters()) for layer in model.model.layers]
    blocks = {
        name.split(".")[-2].removesuffix("_proj"): np.stack([to_numpy(w[name]) for w in layers])
        for name in layers[0]
    }
    outer = {"embed": model.model.embed_tokens, "norm": model.model.norm, "head": model.lm_head}
    return {"blocks": blocks, "outer": {name: to_numpy(m.weight) for name, m in outer.items()}}


def specs_of(weights: dict[str, Any], strategy: str) -> dict[str, Any]:
    specs = jax.tree.map(lambda _: Spec(), weights)
    if strategy == "fsdp":
        specs["blocks"] = dict.fromkeys(weights["blocks"], Spec(None, AXIS))
        specs["outer"] = dict.fromkeys(weights["outer"], Spec(AXIS))
    if strategy == "tp":
        specs["blocks"] |= dict.fromkeys(BY_COLUMN, Spec(None, AXIS))
        specs["blocks"] |= dict.fromkeys(BY_ROW, Spec(None, None, AXIS))
    return specs


def linear(x: Array, weight: Array) -> Array:
    return jnp.einsum("...i,oi->...o", x, weight)


def norm(x: Array, scale: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype) * scale


def rotate(x: Array) -> Array:
    _, length, _, head = x.shape
    angles = np.arange(length)[:, None, None] * 10000 ** (-np.arange(0, head, 2) / head)
    cos, sin = np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def losses_of(strategy: str, size: Size, weights: Any, ids: Array) -> Array:
    """Runs on each rank, and returns its loss as an array of one element."""

    def gathered(shards: Any) -> Any:
        return lax.all_gather(shards, AXIS, tiled=True) if strategy == "fsdp" else shards

    # Under tensor parallelism, the backward pass has its all-reduce here.
    def spread(x: Array) -> Array:
        return lax.pcast(x, AXIS, to="varying") if strategy == "tp" else x

    def summed(x: Array) -> Array:
        return lax.psum(x, AXIS) if strategy == "tp" else x

    def block(x: Array, shards: Any) -> tuple[Array, None]:
        w, by_head = gathered(shards), (*ids.shape, -1, size.width // size.heads)
        h = spread(norm(x, w["input_layernorm"]))
        q, k, v = (linear(h, w[name]).reshape(by_head) for name in "qkv")
        attended = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x += summed(linear(attended.reshape(*ids.shape, -1), w["o"]))
        h = spread(norm(x, w["post_attention_layernorm"]))
        inner = jax.nn.silu(linear(h, w["gate"])) * linear(h, w["up"])
        return x + summed(linear(inner, w["down"])), None

    if strategy == "fsdp":
        # Like FSDP2, this gathers a layer again for the backward pass, and keeps all else.
        block = jax.checkpoint(block, policy=lambda op, *_, **__: op.name != "all_gather")
    outer = gathered(weights["outer"])
    x, _ = lax.scan(block, outer["embed"][ids], weights["blocks"])
    logits = linear(norm(x, outer["norm"]), outer["head"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:]).mean()[None]


def training(
    client: Any, model: Any, strategy: str, size: Size, ids: torch.Tensor
) -> Callable[[], float]:
    """Returns a step on the client's devices, which returns this rank's loss."""
    mesh, (device,) = Mesh(client.devices(), (AXIS,)), client.local_devices()
    whole = weights_of(model)
    specs, by_rank = specs_of(whole, strategy), Spec() if strategy == "tp" else Spec(AXIS)

    def place(array: np.ndarray, spec: Spec) -> Array:
        return jax.make_array_from_callback(
            array.shape, NamedSharding(mesh, spec), array.__getitem__
        )

    optimizer = optax.adamw(RATE, weight_decay=0.01)
    weights = jax.tree.map(place, whole, specs)
    adam, *others = jax.tree.map(np.array, optimizer.init(whole))
    moments = {name: jax.tree.map(place, getattr(adam, name), specs) for name in ("mu", "nu")}
    state = adam._replace(count=place(adam.count, Spec()), **moments), *others
    on_ranks = jax.shard_map(
        partial(losses_of, strategy, size), mesh=mesh, in_specs=(specs, by_rank), out_specs=by_rank
    )

    def mean_loss(weights: Any, ids: Array) -> tuple[Array, Array]:
        losses = on_ranks(weights, ids)
        return losses.mean(), losses

    # Otherwise XLA could choose new shardings, and the second step would compile again.
    kept = *jax.tree.map(lambda x: x.sharding, (weights, state)), NamedSharding(mesh, by_rank)

    @partial(jax.jit, donate_argnums=(0, 1), out_shardings=kept)
    def update(weights: Any, state: Any, ids: Array) -> Any:
        gradients, losses = jax.grad(mean_loss, has_aux=True)(weights, ids)
        changes, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, changes), state, losses

    shape = len(ids) * (1 if strategy == "tp" else mesh.size), size.tokens

    def step() -> float:
        nonlocal weights, state
        part = jax.device_put(ids.numpy().astype(np.int32), device)
        batch = jax.make_array_from_single_device_arrays(shape, kept[-1], [part])
        weights, state, losses = update(weights, state, batch)
        return np.asarray(losses.addressable_data(0)).item()

    return step
