"""Times a step with sparse gradients on a table, and on one with ten times as many rows."""

import argparse
import statistics
import time

import torch

import torch_tpu  # noqa: F401

OPTIMIZERS = {
    "SGD": torch.optim.SGD,
    "Adagrad": torch.optim.Adagrad,
    "SparseAdam": torch.optim.SparseAdam,
}
WIDTH = 64
BATCH = (256, 8)
WARM_STEPS, TIMED_STEPS = 12, 20


def step_seconds(optimizer_type, rows, is_sparse):
    table = torch.nn.EmbeddingBag(rows, WIDTH, sparse=is_sparse, device="tpu")
    optimizer, seconds = optimizer_type(table.parameters(), lr=0.01), []
    for _ in range(WARM_STEPS + TIMED_STEPS):
        ids, start = torch.randint(rows, BATCH), time.perf_counter()
        table(ids.to("tpu")).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.tpu.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[WARM_STEPS:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    rows = parser.parse_args().rows
    torch.manual_seed(0)
    torch.sparse.check_sparse_tensor_invariants.disable()
    print(f"| Optimizer | {rows:,} rows, ms | {10 * rows:,} rows, ms | Ratio |\n|---|---|---|---|")
    runs = [(name, kind, True) for name, kind in OPTIMIZERS.items()]
    for name, kind, is_sparse in [*runs, ("SGD, with dense gradients", torch.optim.SGD, False)]:
        small, large = (step_seconds(kind, count, is_sparse) for count in (rows, 10 * rows))
        print(f"| {name} | {small * 1e3:.1f} | {large * 1e3:.1f} | {large / small:.2f} |")


if __name__ == "__main__":
    main()
