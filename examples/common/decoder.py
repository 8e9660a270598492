"""The decoder of Llama and Qwen. Its weights have the names that their checkpoints use."""

import math
import sys
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PretrainedConfig

from common.experts import Experts

KINDS = ("llama", "qwen2", "qwen3", "qwen3_moe")


class Cache(NamedTuple):
    """A key-value cache of fixed length, so that one compiled program generates every token."""

    # The keys and values of each layer. A layer allocates its pair at its first call.
    arrays: dict[int, tuple[Tensor, Tensor]]
    # The positions in the cache that the new tokens are written to.
    slots: Tensor
    # Each sequence's first real slot. Prompts are padded on the left.
    starts: Tensor
    length: int


class Place(NamedTuple):
    """The tokens' positions, as rotary angles and as an attention mask over the cache."""

    cos: Tensor
    sin: Tensor
    visible: Tensor | None


def frequencies(config: PretrainedConfig, width: int) -> Tensor:
    rope = config.rope_parameters
    plain = rope["rope_theta"] ** -(torch.arange(0, width, 2, device="cpu") / width)
    if rope["rope_type"] == "default":
        return plain
    if rope["rope_type"] != "llama3":
        sys.exit(f"this example has no rotary embedding of the type {rope['rope_type']}")
    # Llama 3 divides low frequencies by `factor`, keeps high ones, and interpolates in between.
    turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return torch.lerp(plain / rope["factor"], plain, ((turns - low) / (high - low)).clamp(0, 1))


def rotate(x: Tensor, place: Place) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    turned = [first * place.cos - second * place.sin, second * place.cos + first * place.sin]
    return torch.cat(turned, dim=-1).to(x.dtype)


def head_width(config: PretrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


class Norm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        # Under autocast, the input can be bfloat16 while the weight is float32.
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


class Attention(nn.Module):
    def __init__(self, config: PretrainedConfig, number: int) -> None:
        super().__init__()
        self.number, self.width = number, head_width(config)
        queries, keys = (
            self.width * config.num_attention_heads,
            self.width * config.num_key_value_heads,
        )
        has_bias = getattr(config, "attention_bias", False)
        inputs_have_bias = has_bias or config.model_type == "qwen2"
        self.q_proj = nn.Linear(config.hidden_size, queries, inputs_have_bias)
        self.k_proj = nn.Linear(config.hidden_size, keys, inputs_have_bias)
        self.v_proj = nn.Linear(config.hidden_size, keys, inputs_have_bias)
        self.o_proj = nn.Linear(queries, config.hidden_size, has_bias)
        norm = Norm if config.model_type.startswith("qwen3") else nn.Identity
        self.q_norm, self.k_norm = (norm(self.width, config.rms_norm_eps) for _ in range(2))

    def forward(self, x: Tensor, place: Place, cache: Cache | None) -> Tensor:
        query, key, value = (
            project(x).unflatten(-1, (-1, self.width)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key = rotate(self.q_norm(query), place), rotate(self.k_norm(key), place)
        if cache:
            if self.number not in cache.arrays:
                shape = *key.shape[:2], cache.length, self.width
                cache.arrays[self.number] = key.new_zeros(shape), value.new_zeros(shape)
            keys, values = cache.arrays[self.number]
            key, value = (
                keys.index_copy_(2, cache.slots, key),
                values.index_copy_(2, cache.slots, value),
            )
        mixed = F.scaled_dot_product_attention(
            query, key, value, place.visible, is_causal=not cache, enable_gqa=True
        )
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, config: PretrainedConfig) -> None:
        super().__init__()
        has_bias = getattr(config, "mlp_bias", False)
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, has_bias)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, has_bias)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, has_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, config: PretrainedConfig, number: int) -> None:
        super().__init__()
        self.input_layernorm = Norm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, number)
        self.post_attention_layernorm = Norm(config.hidden_size, config.rms_norm_eps)
        self.mlp = Experts(config) if config.model_type == "qwen3_moe" else Mlp(config)

    def forward(self, x: Tensor, place: Place, cache: Cache | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), place, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    def __init__(self, config: PretrainedConfig) -> None:
        super().__init__()
        if config.model_type not in KINDS or getattr(config, "use_sliding_window", False):
            sys.exit(f"this example runs only {', '.join(KINDS)}, without sliding windows")
        self.config, self.frequencies = config, frequencies(config, head_width(config))
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(
            Layer(config, number) for number in range(config.num_hidden_layers)
        )
        self.norm = Norm(config.hidden_size, config.rms_norm_eps)
        if not config.tie_word_embeddings:
            self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def forward(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        """Returns the logits of every position, or with a cache only those of the last position."""
        x, place = self.embed_tokens(ids), self._locate(ids, cache)
        for layer in self.layers:
            x = layer(x, place, cache)
        head = getattr(self, "lm_head", self.embed_tokens)
        return F.linear(self.norm(x[:, -1] if cache else x), head.weight).float()

    def _locate(self, ids: Tensor, cache: Cache | None) -> Place:
        positions, visible = torch.arange(ids.shape[1], device=ids.device)[None], None
        if cache:
            positions = cache.slots - cache.starts[:, None]
            slots = torch.arange(cache.length, device=ids.device)
            visible = (slots <= cache.slots[:, None]) & (slots >= cache.starts[:, None, None, None])
        angles = positions[:, None, :, None] * self.frequencies.to(ids.device)
        return Place(angles.cos(), angles.sin(), visible)
