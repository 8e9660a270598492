"""Trains a GPT on the characters of a text, and then samples from it."""

import sys
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.job import Job, Stopwatch, at_least, new_parser
from common.text import composed, passages_of, read_text

# For each size: the layers, the heads, the width and the context length. "real" is GPT-2's size.
SIZES = {"small": (3, 4, 128, 64), "real": (12, 12, 768, 1024)}
RATES = {"small": 2e-3, "real": 3e-4}


class Block(nn.Module):
    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.combine = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            self.project(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.combine(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, symbols: int, layers: int, heads: int, width: int, context: int) -> None:
        super().__init__()
        self.context = context
        self.symbols, self.positions = nn.Embedding(symbols, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(heads, width) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, symbols))

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.blocks(self.symbols(ids) + self.positions.weight[: ids.shape[1]]))


@torch.no_grad()
def sample(job: Job, model: Gpt, prompt: list[int]) -> list[int]:
    ids, watch = prompt.copy(), Stopwatch(job.device, range(job.options.new_tokens))
    for _ in watch:
        # Attention is causal, so padding on the right changes no logits and keeps the shape fixed.
        window = ids[-model.context :]
        padded = torch.tensor([window + [0] * (model.context - len(window))]).to(job.device)
        with job.autocast():
            logits = model(padded)[0].index_select(
                0, torch.tensor([len(window) - 1]).to(job.device)
            )
        ids.append(int(torch.multinomial((logits.float() / 0.7).softmax(-1), 1)))
    job.note_speed("sampling", watch, (1, "tokens"))
    return ids


def main(arguments: Sequence[str] | None = None) -> tuple[Job, str]:
    parser = new_parser(__doc__, steps=1000, batch_size=16)
    parser.add_argument("--text", type=Path, help="a file, instead of Python's language reference")
    parser.add_argument("--prompt", help="what the sample starts with, instead of the text's start")
    parser.add_argument("--new-tokens", type=at_least(0), default=300, help="characters to sample")
    job = Job(parser, arguments)

    text = read_text(job.options.text)
    symbols = sorted(set(text))
    numbers = {symbol: number for number, symbol in enumerate(symbols)}
    prompt = composed(job.options.prompt or text[:10])
    if unknown := set(prompt) - set(symbols):
        sys.exit(f"the prompt has characters that the text lacks: {sorted(unknown)}")
    passages = passages_of([numbers[symbol] for symbol in text], SIZES[job.options.size][-1])

    model = Gpt(len(symbols), *SIZES[job.options.size]).to(job.device)
    forward = job.prepare(model)

    def compute_loss() -> Tensor:
        ids = passages[job.sample(len(passages))].to(job.device)
        return F.cross_entropy(forward(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())

    optimizer = torch.optim.AdamW(model.parameters(), RATES[job.options.size])
    tokens = job.ranks * job.options.batch_size * model.context
    job.train(model, optimizer, compute_loss, (tokens, "tokens"))
    written = "".join(
        symbols[i] for i in sample(job, model, [numbers[symbol] for symbol in prompt])
    )
    job.print(written)
    job.finish()
    return job, written


if __name__ == "__main__":
    main()
