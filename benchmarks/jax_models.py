"""The models of models.py, written by hand for JAX. Images are NHWC, and kernels HWIO."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from models import GROUPS, HEADS, LAYERS, TABLES, WIDTH

Weights = dict[str, Array]


def linear(w: Weights, name: str, x: Array) -> Array:
    weight = w[f"{name}.weight"]
    y = x.astype(weight.dtype) @ weight.T
    return y + w[f"{name}.bias"] if f"{name}.bias" in w else y


def standardize(x: Array, axes: tuple[int, ...]) -> Array:
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)


def normalize(w: Weights, name: str, x: Array, axes: tuple[int, ...] = (-1,)) -> Array:
    return standardize(x, axes) * w[f"{name}.weight"] + w[f"{name}.bias"]


def attend(q: Array, k: Array, v: Array, mask: Array) -> Array:
    scores = jnp.where(mask, q @ k.swapaxes(-2, -1) * q.shape[-1] ** -0.5, -jnp.inf)
    return jax.nn.softmax(scores.astype(jnp.float32)).astype(v.dtype) @ v


def mlp(w: Weights, x: Array, prefix: str = "") -> Array:
    for layer in ("0", "2"):
        x = jax.nn.relu(linear(w, prefix + layer, x))
    return linear(w, prefix + "4", x)


def gpt(w: Weights, ids: Array) -> Array:
    batch, length = ids.shape
    x = (w["tokens.weight"][ids] + w["positions.weight"][:length]).reshape(-1, WIDTH)
    for block in (f"blocks.{i}" for i in range(LAYERS)):
        qkv = linear(w, f"{block}.qkv", normalize(w, f"{block}.norm1", x))
        q, k, v = qkv.reshape(batch, length, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
        attended = attend(q, k, v, jnp.tri(length, dtype=bool))
        x += linear(w, f"{block}.out", attended.swapaxes(1, 2).reshape(x.shape))
        hidden = linear(w, f"{block}.up", normalize(w, f"{block}.norm2", x))
        x += linear(w, f"{block}.down", jax.nn.gelu(hidden))
    return linear(w, "head", normalize(w, "norm", x))


def gpt_in_bfloat16(w: Weights, ids: Array) -> Array:
    """As under autocast, the norms and the residual stream stay in float32."""
    wide = ("norm", "tokens", "positions")
    narrow = {n: x.astype(jnp.bfloat16) for n, x in w.items() if not any(k in n for k in wide)}
    return gpt(w | narrow, ids).astype(jnp.float32)


def conv(w: Weights, name: str, x: Array, stride: int = 1) -> Array:
    kernel = w[f"{name}.weight"]
    padding = [(kernel.shape[0] // 2,) * 2] * 2
    y = lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return y + w[f"{name}.bias"] if f"{name}.bias" in w else y


def conv_norm(w: Weights, name: str, x: Array, stride: int) -> Array:
    """Batch norm uses the batch's statistics and keeps no running ones."""
    return normalize(w, f"{name}.1", conv(w, f"{name}.0", x, stride), (0, 1, 2))


def resnet(w: Weights, x: Array) -> Array:
    x = jax.nn.relu(conv_norm(w, "stem", x.transpose(0, 2, 3, 1), 2))
    padding = ((0, 0), (1, 1), (1, 1), (0, 0))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for block in (f"blocks.{i}" for i in range(8)):
        stride = 2 if f"{block}.skip.0.weight" in w else 1
        y = jax.nn.relu(conv_norm(w, f"{block}.first", x, stride))
        skip = conv_norm(w, f"{block}.skip", x, stride) if stride > 1 else x
        x = jax.nn.relu(conv_norm(w, f"{block}.second", y, 1) + skip)
    return linear(w, "head", x.mean((1, 2)))


def dlrm(w: Weights, dense: Array, ids: Array) -> Array:
    x = mlp(w, dense, "bottom.")
    bags = [w[f"tables.{i}.weight"][ids[i]].sum(1) for i in range(TABLES)]
    features = jnp.stack([x, *bags], axis=1)
    rows, columns = jnp.tril_indices(TABLES + 1, -1)
    products = (features @ features.swapaxes(1, 2))[:, rows, columns]
    return mlp(w, jnp.concatenate([x, products], axis=1), "top.").squeeze(1)


def unet_stage(w: Weights, name: str, x: Array, stride: int = 1) -> Array:
    x = conv(w, f"{name}.0", x, stride)
    x = standardize(x.reshape(*x.shape[:3], GROUPS, -1), (1, 2, 4)).reshape(x.shape)
    return jax.nn.silu(x * w[f"{name}.1.weight"] + w[f"{name}.1.bias"])


def unet(w: Weights, x: Array) -> Array:
    x, skips = x.transpose(0, 2, 3, 1), []
    for i, stride in enumerate((1, 2, 2)):
        x = unet_stage(w, f"down.{i}", x, stride)
        skips.append(x)
    x = unet_stage(w, "middle", skips.pop())
    for i in range(2):
        doubled = x.repeat(2, axis=1).repeat(2, axis=2)
        x = unet_stage(w, f"up.{i}", jnp.concatenate([doubled, skips.pop()], axis=-1))
    return conv(w, "head", x).transpose(0, 3, 1, 2)
