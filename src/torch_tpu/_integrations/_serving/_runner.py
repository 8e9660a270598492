"""Pads each batch to one of a few shapes, and replays the model's graph for that shape."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.generation.continuous_batching.model_runner import ModelRunner
from transformers.generation.continuous_batching.utils import build_attention_mask, logger

from torch_tpu import _tpu
from torch_tpu._integrations._serving._cache import Cache

# A step's inputs by name. Their shapes choose the graph.
Batch = dict[str, Tensor]

# A TPU multiplies this many rows about as fast as one, since it waits for the weights.
LEAST_TOKENS = 16
LEAST_DENSE_KEYS = 512


def _bucket(size: int, least: int) -> int:
    """Returns the first of `least` and its doublings that holds `size`."""
    return least << (max(size - 1, 0) // least).bit_length()


def _padded(vector: Tensor, size: int, value: int = 0) -> Tensor:
    return F.pad(vector.int(), (0, size - len(vector)), value=value)


class Runner(ModelRunner):
    cache: Cache
    cb_config: Any
    inputs_and_outputs: Any

    def __init__(self, processor: Any) -> None:
        super().__init__(
            processor.logit_processor,
            processor.cb_config,
            processor.inputs_and_outputs,
            processor.cache,
            processor.do_sample,
            processor.return_logprobs,
        )
        self.can_capture = True

    def compute_batch(self, model: Any, batch_data: dict[str, Any]) -> None:
        outputs = self._run(model, self._pad(batch_data, batch_data["input_ids"].shape[1]))
        requests = len(batch_data["logits_indices"])
        self.inputs_and_outputs.output_ids[:, :requests] = outputs.cpu()[:, :requests]

    def warmup(self, model: Any) -> None:
        """Runs a batch of nothing but padding in every bucket."""
        self.inputs_and_outputs.reset()
        no_requests = self.inputs_and_outputs.get_model_kwargs()
        tokens = self.cache.max_batch_tokens
        for bucket in sorted({self._tokens_for(count) for count in range(tokens + 1)}):
            self._run(model, self._pad(no_requests, bucket))
        _tpu.synchronize(model.device)

    def _tokens_for(self, count: int) -> int:
        return min(_bucket(count, LEAST_TOKENS), self.cache.max_batch_tokens)

    def _pad(self, given: dict[str, Any], least_tokens: int) -> Batch:
        """Returns transformers' batch in a bucket. Padding tokens belong to no request."""
        requests = len(given["logits_indices"])
        # A request that is about to be forked may have no token.
        tokens = self._tokens_for(max(least_tokens, requests))
        rows = min(tokens, self.cb_config.max_requests_per_batch)
        written = _padded(given["write_index"][0], tokens, self.cache.allocator.write_trash_index)
        sampling = self.inputs_and_outputs.logits_processors_defaults.repeat(1, rows)
        sampling[:, :requests] = given["logits_processor_args"]
        batch = {
            "input_ids": _padded(given["input_ids"][0], tokens)[None],
            "position_ids": _padded(given["position_ids"][0], tokens)[None],
            "logits_indices": _padded(given["logits_indices"], rows),
            "logits_processor_args": sampling,
            "written_pages": written // self.cache.page_size,
            "written_offsets": written % self.cache.page_size,
        }
        if self.cache.layers.is_paged:
            return batch | self._page_table(given, rows)
        return batch | self._dense_keys(given, tokens)

    def _page_table(self, given: dict[str, Any], rows: int) -> Batch:
        query_starts, (key_starts,) = given["cu_seq_lens_q"], given["cu_seq_lens_k"].values()
        requests = self.inputs_and_outputs.requests_in_batch[: len(query_starts) - 1]
        blocks = [self.cache.allocator.block_table[each.state.request_id] for each in requests]
        width = _bucket(max(map(len, blocks), default=0), self.cache.table_width)
        table = torch.zeros(rows, width, dtype=torch.int32, device="cpu")
        for row, own in zip(table.numpy(), blocks, strict=False):
            row[: len(own)] = own
        return {
            "query_starts": _padded(query_starts, rows + 1, int(query_starts[-1])),
            "key_counts": _padded(key_starts.diff(), rows),
            "block_table": table,
        }

    def _dense_keys(self, given: dict[str, Any], tokens: int) -> Batch:
        """Returns where all requests' keys are, and a mask for each kind of layer."""
        (key_starts,) = given["cu_seq_lens_k"].values()
        # transformers reads nothing if all of a batch's keys are new.
        read = max(given["read_index"][0], given["write_index"][0], key=len)
        keys = _bucket(len(read), LEAST_DENSE_KEYS)
        read = _padded(read, keys, self.cache.allocator.read_trash_index)
        page_size, dtype = self.cache.page_size, self.cache.dtype
        batch = {"read_pages": read // page_size, "read_offsets": read % page_size}
        for kind, window in self.cache.windows.items():
            batch[kind] = read.new_full((1, 1, tokens, keys), torch.finfo(dtype).min, dtype=dtype)
            starts = given["cu_seq_lens_q"].tolist(), key_starts.tolist()
            build_attention_mask(batch[kind], *starts, sliding_window=window or 1)
        return batch

    def _run(self, model: Any, batch: Batch) -> Tensor:
        shapes = tuple(tensor.shape for tensor in batch.values())
        if shapes in self.cache.graphs:
            graph, inputs, outputs = self.cache.graphs[shapes]
            for name, tensor in batch.items():
                inputs[name].copy_(tensor)
            graph.replay()
            return outputs
        inputs = {name: tensor.to(model.device) for name, tensor in batch.items()}
        # The warm-up runs on the user's thread, whose autocast would otherwise stay in the graph.
        with _tpu.device(model.device), torch.autocast("tpu", enabled=False):
            if self.can_capture and (captured := self._capture(model, inputs)):
                self.cache.graphs[shapes] = graph, _, outputs = captured
                graph.replay()
                return outputs
            return self._step(model, inputs)

    def _capture(self, model: Any, inputs: Batch) -> tuple[_tpu.TPUGraph, Batch, Tensor] | None:
        try:
            with _tpu.graph(graph := _tpu.TPUGraph()):
                return graph, inputs, self._step(model, inputs)
        except RuntimeError as error:
            # The model may read a value, for one. An error of another kind will come again.
            logger.warning(f"The model runs eagerly, since it cannot be captured: {error}")
            self.can_capture = False
            return None

    def _step(self, model: Any, batch: Batch) -> Tensor:
        """Returns a row of new tokens, and maybe a row with the bits of their log-probabilities."""
        masks = {kind: batch[kind] for kind in self.cache.windows if kind in batch}
        names = "input_ids", "position_ids", "logits_indices", "logits_processor_args"
        arguments: dict[str, Any] = {name: batch[name] for name in names}
        arguments |= {
            "cache": self.cache,
            "batch": batch,
            "use_cache": False,
            "is_causal": not masks,
        }
        arguments["attention_mask"] = masks if len(masks) > 1 else next(iter(masks.values()), None)
        if self.supports_logits_to_keep(model):
            arguments["logits_to_keep"] = batch["logits_indices"]
        outputs = batch["logits_indices"].new_zeros(
            1 + self.return_logprobs, len(batch["logits_indices"])
        )
        self._forward_process_and_sample(model, arguments, outputs, outputs, outputs)
        return outputs
