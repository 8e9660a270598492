"""JAX's splash attention, a Pallas kernel, as a choice for `scaled_dot_product_attention`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from torch import Tensor

from torch_tpu._jax import jax
from torch_tpu._transforms import is_transforming

# The kernel takes only whole tiles, and a tile's sides are multiples of the chip's lanes.
LANES = 128
TILES = (512, 256, LANES)
DTYPES = (torch.float32, torch.bfloat16)
# The second key serves inference mode, which skips the first.
DISPATCH_KEYS = ("AutogradPrivateUse1", "PrivateUse1")


def kernel(query: Any, key: Any, value: Any, is_padding: Any, *, is_causal: bool) -> Any:
    """Attends within JAX, with scaled queries. `is_padding` marks the keys that are left out."""
    heads, queries, keys = query.shape[1], query.shape[2], key.shape[2]
    rows, columns = (next(tile for tile in TILES if size % tile == 0) for size in (queries, keys))
    tiles = splash.BlockSizes(
        block_q=rows,
        block_kv=columns,
        block_q_dkv=rows,
        block_kv_dkv=columns,
        block_q_dq=rows,
        block_kv_dq=columns,
    )
    mask = (splash.CausalMask if is_causal else splash.FullMask)((queries, keys))
    attend = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads), block_sizes=tiles
    )
    segments = splash.SegmentIds(jax.numpy.zeros(queries, is_padding.dtype), is_padding)
    return jax.vmap(functools.partial(attend, segment_ids=segments))(query, key, value)


def _fits(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    """Whether the kernel takes these tensors. Our own attention takes others, or raises."""
    for tensor in (query, key, value):
        if tensor.dim() != 4 or tensor.numel() == 0 or tensor.device != query.device:
            return False
        if tensor.dtype != query.dtype or tensor.dtype not in DTYPES:
            return False
    heads, key_heads = query.shape[1], key.shape[1]
    return (
        query.shape[0] == key.shape[0]
        and query.shape[3] == key.shape[3]
        and key.shape[:3] == value.shape[:3]
        and (heads == key_heads or (enable_gqa and heads % key_heads == 0))
        # A decoder's few queries would waste most of a tile.
        and query.shape[2] >= LANES
    )


def _padded(tensor: Tensor) -> Tensor:
    return F.pad(tensor, (0, 0, 0, -tensor.shape[2] % LANES))


def _attend(op: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    padded_key = _padded(key)
    is_padding = torch.arange(padded_key.shape[2], device=key.device) >= key.shape[2]
    result = op(_padded(query), padded_key, _padded(value), is_padding.int())
    return result[:, :, : query.shape[2]]


class Override:
    """Sends the calls that fit to the kernel, until `remove` is called.

    `ops` has `kernel` as a function of tensors, for each value of `is_causal`.
    """

    def __init__(self, ops: dict[bool, Callable[..., Tensor]]) -> None:
        self.ops = ops
        self.library = torch.library.Library("aten", "IMPL")
        name = "scaled_dot_product_attention"
        usual = {key: torch.library.get_kernel(f"aten::{name}", key) for key in DISPATCH_KEYS}
        for key in DISPATCH_KEYS:
            choose = functools.partial(self.choose, usual[key])
            self.library.impl(name, choose, key, with_keyset=True, allow_override=True)

    def choose(
        self,
        usual: Any,
        keys: torch.DispatchKeySet,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        # The kernel has no forward derivative, and its gradient has no derivative at all.
        is_plain = attn_mask is None and dropout_p == 0 and not is_transforming()
        if is_plain and _fits(query, key, value, enable_gqa):
            scale = query.shape[3] ** -0.5 if scale is None else scale
            return _attend(self.ops[is_causal], query * scale, key, value)
        arguments = query, key, value, attn_mask, dropout_p, is_causal
        return usual.call_boxed(keys, *arguments, scale=scale, enable_gqa=enable_gqa)

    def remove(self) -> None:
        self.library._destroy()
