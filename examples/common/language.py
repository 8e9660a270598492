"""Generating from a decoder, and fine-tuning it."""

from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.decoder import Cache, Decoder
from common.job import Job, Stopwatch, at_least
from common.text import passages_of, read_text

# Lengths are rounded up to a multiple of this, so that most prompts reuse compiled programs.
BLOCK = 32


def _rounded(length: int) -> int:
    return -(-length // BLOCK) * BLOCK


def _captured(function: Callable[[], None]) -> Callable[[], None]:
    """Returns a function that repeats the ops of `function` without running its Python."""
    graph = torch.accelerator.Graph()
    graph.capture_begin()
    try:
        function()
    finally:
        graph.capture_end()
    return graph.replay


def greedy_tokens(
    model: Decoder, prompts: list[list[int]], count: int, device: torch.device
) -> Iterator[list[int]]:
    """Yields the next token of every prompt, `count` times."""
    width = _rounded(max(map(len, prompts)))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts]).to(device)
    starts = torch.tensor([width - len(prompt) for prompt in prompts]).to(device)
    cache = Cache({}, torch.arange(width).to(device), starts, _rounded(width + count))

    @torch.no_grad()
    def predict(ids: Tensor, cache: Cache) -> Tensor:
        return model(ids, cache).argmax(-1, keepdim=True)

    ids = predict(ids, cache)
    cache = cache._replace(slots=torch.tensor([width]).to(device))

    def advance() -> None:
        ids.copy_(predict(ids, cache))
        cache.slots.add_(1)

    yield ids.flatten().tolist()
    # A graph cannot hold collectives.
    can_replay = device.type == "tpu" and not torch.distributed.is_initialized()
    next_token = _captured(advance) if can_replay and count > 1 else advance
    for _ in range(count - 1):
        next_token()
        yield ids.flatten().tolist()


def generate(job: Job, model: Decoder, tokenizer: Any, prompts: list[list[int]]) -> list[str]:
    """Prints the first answer as it comes, and the others at the end."""
    answers: list[list[int]] = [[] for _ in prompts]
    shown = ""

    def until_all_end() -> Iterator[list[int]]:
        for tokens in greedy_tokens(model, prompts, job.options.new_tokens, job.device):
            yield tokens
            if all(tokenizer.eos_token_id in answer for answer in answers):
                return

    watch = Stopwatch(job.device, until_all_end())
    with job.autocast():
        for tokens in watch:
            for answer, token in zip(answers, tokens, strict=True):
                if tokenizer.eos_token_id not in answer:
                    answer.append(token)
            # A character can span several tokens, so hold back an incomplete one at the end.
            text = tokenizer.decode(answers[0], skip_special_tokens=True).rstrip("\ufffd")
            job.print(text[len(shown) :], end="")
            shown = text
    texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
    job.print("\n---\n".join(["", *texts[1:]]))
    job.note_speed("generation", watch, (len(prompts), "tokens"))
    return texts


def fine_tune(
    job: Job,
    model: Decoder,
    forward: nn.Module,
    tokenizer: Any,
    rate: float,
    ranks_share_a_batch: bool = False,
) -> None:
    length = job.options.length
    passages = passages_of(tokenizer(read_text(job.options.text), verbose=False).input_ids, length)

    def compute_loss() -> Tensor:
        ids = passages[job.sample(len(passages), ranks_share_a_batch)].to(job.device)
        return F.cross_entropy(forward(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())

    weights = [weight for weight in model.parameters() if weight.requires_grad]
    # An optimizer's parameter group cannot mix sharded weights with plain ones.
    kinds = dict.fromkeys(map(type, weights))
    groups = [{"params": [w for w in weights if type(w) is kind]} for kind in kinds]
    tokens = job.options.batch_size * length * (1 if ranks_share_a_batch else job.ranks)
    job.train(model, torch.optim.AdamW(groups, rate), compute_loss, (tokens, "tokens"))


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", help="a hub name or a folder, instead of the one that --size picks")
    add("--prompt", action="append", help="may be given several times")
    add("--new-tokens", type=at_least(1), default=40, help="for each prompt, at most")
    add("--text", type=Path, help="a file to learn from, instead of Python's language reference")
    add("--length", type=at_least(1), default=128, help="tokens in a passage")
