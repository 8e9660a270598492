"""Plans a Llama on a mesh, and reads what its programs send from XLA's compiler for H100s.

The process needs a mesh of eight devices, and the CUDA plugin on its path. No op is run.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig, StaticCache

from torch_tpu._plan._chips import H100
from torch_tpu._plan._collectives import Exchange
from torch_tpu._plan._compiler import Compiler
from torch_tpu._plan._costs import Costs, exact_bytes
from torch_tpu._plan._recorder import Recorder

CHIPS = 8


@contextmanager
def planned_llama(config: LlamaConfig) -> Iterator[tuple[Any, Recorder]]:
    recorder = Recorder()
    with recorder.recording("h100", 80 << 30):
        with torch.device("tpu"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        yield model, recorder


def exchanges_from(first_launch: int, recorder: Recorder) -> Counter[Exchange]:
    with closing(Compiler(H100.hosts[CHIPS])) as compiler:
        exchanges = Costs(compiler, CHIPS).exchanges_of(recorder.launches[0][first_launch:])
    assert exchanges, "the compiler has shown no collective"
    return exchanges


def sent_bytes(exchanges: Counter[Exchange]) -> float:
    return sum(exchange.sent_bytes * count for exchange, count in exchanges.items())


def token_ids(batch: int, length: int) -> torch.Tensor:
    return torch.ones(batch, length, dtype=torch.long).to("tpu")


def training_step(config: LlamaConfig, batch: int, length: int) -> tuple[Counter[Exchange], float]:
    """Returns the exchanges of one step, and the bytes that textbook FSDP sends from each chip."""
    with planned_llama(config) as (model, recorder):
        optimizer, ids = torch.optim.AdamW(model.parameters()), token_ids(batch, length)
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
    # It gathers the weights for each of the two passes, and reduce-scatters their gradients.
    textbook = 3 * sum(weight.nbytes for weight in model.parameters()) * (CHIPS - 1) / CHIPS
    return exchanges_from(0, recorder), textbook


def decoded_token(config: LlamaConfig, batch: int, length: int, cache: str) -> Counter[Exchange]:
    """Returns the exchanges of the second token after a prompt, with a cache of that kind."""
    with planned_llama(config) as (model, recorder), torch.no_grad():
        is_static = cache == "static"
        past = StaticCache(config, 2 * length) if is_static else DynamicCache(config=config)
        ids = token_ids(batch, length)
        for _ in range(3):
            first_launch = recorder.devices[0].planner.launch_count()
            ids = model.eval()(ids, cache=past, logits_to_keep=1).logits.argmax(-1)
            torch.tpu.synchronize()
    return exchanges_from(first_launch, recorder)


def more_than_activations(
    exchanges: Counter[Exchange], config: LlamaConfig, batch: int
) -> list[Exchange]:
    """Returns the exchanges that are too large for one token's activations, and are not logits."""
    widest, logits = batch * config.intermediate_size, batch * config.vocab_size
    sizes = {exchange: math.prod(exchange.shape) for exchange in exchanges}
    return [
        e for e, size in sizes.items() if size > widest and size not in (logits, logits / CHIPS)
    ]


def fullest_shares(config: LlamaConfig, batch: int, length: int) -> tuple[float, float]:
    """Returns one chip's bytes over an eighth of all, after a forward pass and after a step.

    Splits are even, so every chip is as full as the fullest.
    """
    with planned_llama(config) as (model, recorder):

        def share() -> float:
            torch.tpu.synchronize()
            shards = recorder.devices[0].planner.census()
            held = sum(exact_bytes(kind) * count for kind, count in shards.items())
            return held / (torch.tpu.memory_allocated() / CHIPS)

        optimizer, ids = torch.optim.AdamW(model.parameters()), token_ids(batch, length)
        loss = model(ids, labels=ids, use_cache=False).loss
        with_activations = share()
        loss.backward()
        optimizer.step()
        return with_activations, share()
