"""Finds out how a model attends, and lets a cache take the place of its attention function."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

# A model passes its keywords to the cache's `update`, and then to its attention function. The cache
# can add a function under this keyword, which then attends in the place of the model's own.
ATTEND = "tpu_attend"
# These keywords change the scores in ways that `varlen_attn` cannot.
UNSUPPORTED = ("softcap", "s_aux", "position_bias")
PROBE_TOKENS = 16


class Layers(NamedTuple):
    # By layer: the heads and the head size of a token's key, and those of its value.
    shapes: dict[int, list[tuple[int, int]]]
    # Whether paged attention computes what every layer's own attention does.
    is_paged: bool


def _diverted(usual: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(usual)
    def attend(*arguments: Any, **options: Any) -> Any:
        return options.pop(ATTEND, usual)(*arguments, **options)

    return attend


@functools.cache
def _divert_attention() -> None:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as FUNCTIONS

    for name in ("sdpa", "paged|eager"):
        FUNCTIONS.register(name, _diverted(FUNCTIONS[name]))


class _Probe:
    """A cache that notes what each layer stores, and whether the layer attends to just that."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask
        self.shapes: dict[int, list[tuple[int, int]]] = {}
        self.plain_layers: list[int] = []

    def update(
        self, key: Tensor, value: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        self.shapes[layer_idx] = [(x.shape[1], x.shape[3]) for x in (key, value)]

        def attend(
            module: Any,
            query: Tensor,
            keys: Tensor,
            values: Tensor,
            attention_mask: Any,
            **options: Any,
        ) -> tuple[Tensor, None]:
            is_as_stored = keys is key and values is value and key.shape == value.shape
            has_extras = any(options.get(name) is not None for name in UNSUPPORTED)
            if is_as_stored and attention_mask is self.mask and not has_extras:
                self.plain_layers.append(layer_idx)
            return query.new_zeros(1, query.shape[2], query.shape[1], values.shape[3]), None

        kwargs[ATTEND] = attend
        return key, value


@torch.no_grad()
def probe(model: Any, may_page: bool) -> Layers:
    """Calls the model once. Nothing reads the results, so the device need not compute them."""
    _divert_attention()
    tokens = torch.arange(PROBE_TOKENS)[None]
    mask = torch.zeros(1, 1, PROBE_TOKENS, PROBE_TOKENS, dtype=model.dtype).to(model.device)
    cache = _Probe(mask)
    model(
        input_ids=torch.zeros_like(tokens).to(model.device),
        position_ids=tokens.to(model.device),
        attention_mask=mask,
        cache=cache,
        use_cache=False,
    )
    return Layers(cache.shapes, may_page and cache.plain_layers == list(cache.shapes))
