"""A key-value cache with two typed tensors of pages for each layer, which are updated in place.

transformers keeps all layers in one tensor of bytes. Its bookkeeping of blocks stays: block `b` of
a request is page `b` of every layer. A layer with a sliding window keeps all its tokens too.
"""

import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from transformers.generation.continuous_batching.cache import (
    PagedAttentionCache,
    group_layers_by_attn_type,
)
from transformers.generation.continuous_batching.cache_allocators import (
    SLIDING_ATTENTION,
    FullAttentionCacheAllocator,
)

from torch_tpu import _C, _tpu
from torch_tpu._integrations._serving._attention import ATTEND, Layers

# transformers sets two blocks aside, to which padding tokens are written.
TRASH_BLOCKS = 2
# Sampling holds up to this many arrays of a batch's logits at once, and dense attention of scores.
LOGITS_COPIES = 8
SCORES_COPIES = 3


def _split(heads: int, size: int) -> tuple[list[int], int]:
    """Returns how a mesh splits a tensor of pages, and how many chips then hold each element.

    A chip must have a part of every page, because a request's pages may be anywhere.
    """
    left, dims, copies = {2: heads, 3: size}, [], 1
    for _, chips in _C.mesh_sub_axes():
        dims.append(next((dim for dim in left if left[dim] % chips == 0), -1))
        if dims[-1] in left:
            left[dims[-1]] //= chips
        else:
            copies *= chips
    return dims, copies


def _blocks_of_context(config: Any, options: Any, most: int) -> int:
    """Returns how many blocks a request of the model's full context takes, up to `most`."""
    context = getattr(config, "max_position_embeddings", None)
    return min(math.ceil(context / options.page_size), most) if context else most


def blocks_that_fit(model: Any, layers: Layers, options: Any) -> int:
    """Returns how many blocks fit into the options' share of the device's free memory."""
    config = model.config.get_text_config()
    shapes = [shape for pair in layers.shapes.values() for shape in pair]
    per_token = sum(math.prod(shape) * _split(*shape)[1] for shape in shapes) * model.dtype.itemsize
    if not layers.is_paged:
        scores = options.max_batch_tokens * config.num_attention_heads * torch.float32.itemsize
        per_token += SCORES_COPIES * scores
    logits = options.max_requests_per_batch * config.vocab_size * torch.float32.itemsize

    _tpu.synchronize(model.device)
    free, _ = _tpu.mem_get_info(model.device)
    budget = int(free * options.max_memory_percent) - LOGITS_COPIES * logits
    blocks: int = budget // (per_token * options.page_size) - TRASH_BLOCKS
    if blocks < 1:
        raise torch.OutOfMemoryError(
            f"{model.device} has {free >> 20} MiB free, which leaves no room for a key-value "
            "cache. Lower max_requests_per_batch or page_size, or raise max_memory_percent"
        )
    # With only its four leading bits, the count is likely to be the same at the next start, and
    # the programs in the disk cache then fit.
    blocks -= blocks % (1 << max(blocks.bit_length() - 4, 0))
    usable: int = options.max_requests_per_batch * _blocks_of_context(config, options, blocks)
    return min(blocks, usable)


class _Allocator(FullAttentionCacheAllocator):
    """Hands out blocks. A token's index is its block times the page size, plus its offset."""

    rows_per_token = 1

    def __init__(self, cache: "Cache", options: Any) -> None:
        self.pages, self.is_paged = cache.pages, cache.layers.is_paged
        # transformers only counts these bytes. With its own alignment, a sector is one block.
        self._before_cache_tensor_init(0, [0], options.page_size, 128, options.allow_block_sharing)

    def register_cache_tensor(
        self, bytes_per_sector: int, non_trash_bytes: int, cache_tensor: Tensor, pool: Any
    ) -> None:
        self._after_cache_tensor_init(non_trash_bytes, bytes_per_sector, cache_tensor, pool)

    def get_read_indices(self, request_id: str, past_length: int, query_length: int) -> list[int]:
        if self.is_paged:
            return []
        return super().get_read_indices(request_id, past_length, query_length)

    def copy_blocks(self, source_block_ids: list[int], dest_block_ids: list[int]) -> None:
        for pair in zip(source_block_ids, dest_block_ids, strict=True):
            for tensors in self.pages.values():
                source, destination = torch.tensor(pair, device=tensors[0].device).split(1)
                for pages in tensors:
                    pages[destination] = pages[source]


class Cache(PagedAttentionCache):
    max_batch_tokens: int

    def __init__(self, model: Any, layers: Layers, options: Any) -> None:
        self.layers = layers
        # By layer: its keys and its values, each as [pages, tokens of a page, heads, head size].
        self.pages: dict[int, list[Tensor]] = {}
        # The runner's graphs, which are tied to those tensors.
        self.graphs: dict[Any, tuple[_tpu.TPUGraph, dict[str, Tensor], Tensor]] = {}
        # To the bookkeeping, the model is one layer of full attention, which needs no mask.
        one_layer: Any = SimpleNamespace(num_hidden_layers=1, _attn_implementation=None)
        super().__init__(one_layer, options, torch.device("meta"), {}, model.dtype)
        self.device, self.page_size = model.device, options.page_size

        config = model.config.get_text_config()
        self.table_width = _blocks_of_context(config, options, self.num_sectors)
        groups = group_layers_by_attn_type(config)
        self.windows = {
            kind: config.sliding_window if kind == SLIDING_ATTENTION else None for kind in groups
        }
        self.kinds = {layer: kind for kind, members in groups.items() for layer in members}
        for layer, shapes in layers.shapes.items():
            self.pages[layer] = [self._new_pages(*shape) for shape in shapes]
        _tpu.synchronize(self.device)

    def _create_allocator(self, continuous_batching_config: Any, *_: Any) -> _Allocator:
        self.allocator = _Allocator(self, continuous_batching_config)
        return self.allocator

    def _new_pages(self, heads: int, size: int) -> Tensor:
        shape = self.num_sectors + TRASH_BLOCKS, self.page_size, heads, size
        zeros = torch.zeros(shape, dtype=self.dtype, device=self.device)
        return _C.shard(zeros, _split(heads, size)[0])

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        """Stores a batch's keys and values, which are [1, heads, tokens, head size]."""
        batch, (keys, values) = kwargs["batch"], self.pages[layer_idx]
        written = batch["written_pages"], batch["written_offsets"]
        keys[written] = key_states[0].transpose(0, 1).to(self.dtype)
        values[written] = value_states[0].transpose(0, 1).to(self.dtype)
        if not self.layers.is_paged:
            read = batch["read_pages"], batch["read_offsets"]
            return keys[read].transpose(0, 1)[None], values[read].transpose(0, 1)[None]

        window = self.windows[self.kinds[layer_idx]]

        def attend(
            module: Any, query: Tensor, *_: Any, scaling: float | None = None, **_options: Any
        ) -> tuple[Tensor, None]:
            result: Any = varlen_attn(
                query[0].transpose(0, 1).to(self.dtype),
                keys,
                values,
                cu_seq_q=batch["query_starts"],
                cu_seq_k=None,
                max_q=query.shape[2],
                max_k=batch["block_table"].shape[1] * self.page_size,
                scale=scaling,
                window_size=(window - 1 if window else -1, 0),
                enable_gqa=True,
                seqused_k=batch["key_counts"],
                block_table=batch["block_table"],
            )
            return result[None].to(query.dtype), None

        kwargs[ATTEND] = attend
        return key_states, value_states

    def release_memory(self) -> int:
        """Moves the cache to the host, for a pause."""
        with self._release_lock:
            self.graphs.clear()
            held = sum(x.nbytes for pair in self.pages.values() for x in pair if not x.is_cpu)
            for tensors in self.pages.values():
                tensors[:] = [pages.cpu() for pages in tensors]
            return held

    def restore_memory(self) -> bool:
        """Ends any pause, in which the model may have got other tensors than its graphs read."""
        self.graphs.clear()
        for tensors in self.pages.values():
            if tensors[0].is_cpu:
                tensors[:] = [_C.shard(x.to(self.device), _split(*x.shape[2:])[0]) for x in tensors]
        return True
