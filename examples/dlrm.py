"""Trains DLRM to predict clicks. Under torchrun, the ranks divide its embedding tables.

Without `--data` the clicks are SYNTHETIC.
"""

import itertools
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from common.criteo import CATEGORIES, COUNTS, read_clicks, write_synthetic
from common.job import Job, at_least, new_parser

# For each size: the rows of a table, and the widths of the two MLPs. "real" has MLPerf's widths.
SIZES = {
    "small": (2_000, (64, 16), (128, 64)),
    "real": (1_000_000, (512, 256, 128), (1024, 1024, 512, 256)),
}


def mlp(*widths: int) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(*pair), nn.ReLU()) for pair in itertools.pairwise(widths))
    )


class Tables(nn.Module):
    """This rank's embedding tables, stacked in one weight. They serve the batches of all ranks."""

    def __init__(self, job: Job, rows: int, width: int) -> None:
        super().__init__()
        self.ranks, self.rows = job.ranks, rows
        self.count = -(-CATEGORIES // job.ranks)
        self.first = job.rank * self.count
        seeds = (torch.Generator().manual_seed(self.first + i) for i in range(self.count))
        self.weight = nn.Parameter(
            torch.cat([torch.randn(rows, width, generator=seed) / 20 for seed in seeds])
        )
        # This gradient is a sum over the ranks' batches. Make it a mean, as DDP does for the MLPs.
        self.weight.register_hook(lambda grad: grad / job.ranks)

    def forward(self, codes: Tensor) -> Tensor:
        # Pad with dummy categories, so that every rank has the same number of tables.
        codes = F.pad(codes, (0, self.ranks * self.count - CATEGORIES))
        if self.ranks > 1:
            codes = collectives.all_gather_single(codes, 0, dist.group.WORLD)
        starts = torch.arange(self.count, device=codes.device) * self.rows
        vectors = F.embedding(codes.narrow(1, self.first, self.count) + starts, self.weight)
        if self.ranks > 1:
            # Each rank has looked up every batch in its own tables. After the exchange, it has
            # its own batch's vectors from every table.
            vectors = collectives.all_to_all_single(vectors, None, None, dist.group.WORLD)
            vectors = torch.cat(vectors.chunk(self.ranks), dim=1)
        return vectors[:, :CATEGORIES]


class Interaction(nn.Module):
    def __init__(self, bottom: Sequence[int], top: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer(
            "pairs", torch.triu_indices(CATEGORIES + 1, CATEGORIES + 1, 1), persistent=False
        )
        self.bottom = mlp(COUNTS, *bottom)
        self.top = mlp(bottom[-1] + self.pairs.shape[1], *top).append(nn.Linear(top[-1], 1))

    def forward(self, counts: Tensor, vectors: Tensor) -> Tensor:
        dense = self.bottom(counts)
        features = torch.cat([dense[:, None], vectors], dim=1)
        products = (features @ features.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, products], dim=1)).squeeze(1)


def main(arguments: Sequence[str] | None = None) -> tuple[Job, float]:
    parser = new_parser(__doc__, steps=600, batch_size=512)
    parser.add_argument("--data", type=Path, help="a file in Criteo's format")
    parser.add_argument("--rows", type=at_least(20), help="read at most so many")
    job = Job(parser, arguments)
    options = job.options

    with tempfile.TemporaryDirectory() as scratch:
        if not options.data:
            job.print("These clicks are synthetic.")
            options.data = write_synthetic(Path(scratch, "clicks"), options.rows or 200_000)
        labels, counts, codes = read_clicks(options.data, options.rows)
    # The last tenth of the rows is for testing.
    split = len(labels) - len(labels) // 10
    if len(labels[split:].unique()) < 2:
        sys.exit(f"the last tenth of {options.data} needs rows with and without a click")

    rows, bottom, top = SIZES[options.size]
    tables, interaction = Tables(job, rows, bottom[-1]), Interaction(bottom, top)
    model = nn.ModuleList([tables, interaction]).to(job.device)
    forward = job.prepare(interaction)

    def logits_for(chosen: Tensor) -> Tensor:
        return forward(
            counts[chosen].to(job.device), tables((codes[chosen] % rows).to(job.device))
        ).float()

    def compute_loss() -> Tensor:
        chosen = job.sample(split)
        return F.binary_cross_entropy_with_logits(logits_for(chosen), labels[chosen].to(job.device))

    optimizer = torch.optim.Adagrad(model.parameters(), 0.02)
    job.train(model, optimizer, compute_loss, (job.ranks * options.batch_size, "rows"))
    with torch.no_grad(), job.autocast():
        batches = torch.arange(split, len(labels)).split(options.batch_size)
        scores = torch.cat([logits_for(batch).cpu() for batch in batches])
    auc = float(roc_auc_score(labels[split:], scores))
    job.print(f"AUC on {len(scores):,} held-out rows: {auc:.4f}")
    job.finish()
    return job, auc


if __name__ == "__main__":
    main()
