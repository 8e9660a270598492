"""Measures warm steps between processes on the XLA transport, beside one device and beside JAX."""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import parallel_jax
import parallel_torch
import plugin_ranks
import report
import torch
import torch.distributed as dist
from deep_sizes import SIZES

import torch_tpu  # noqa: F401

Step = Callable[[], float]
STRATEGIES = {"ddp": "DDP", "fsdp": "FSDP2", "tp": "Tensor parallelism"}
# DDP regroups its gradients in its second step, and a small step fuses in its second or third.
WARM_UP_STEPS, STEPS_PER_ROUND = 4, 3


def counts_of(step: Step) -> dict[str, float]:
    """Returns the metrics of one warm step."""
    torch.tpu.synchronize()
    torch.tpu.reset_metrics()
    for _ in range(STEPS_PER_ROUND):
        step()
    torch.tpu.synchronize()
    metrics = torch.tpu.metrics()
    assert metrics["compilations"] == 0, "the step is not warm"
    names = "executions", "collectives", "host_meetings"
    return {name: metrics[name] / STEPS_PER_ROUND for name in names}


def seconds_of(step: Step) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(STEPS_PER_ROUND):
        step()
    # The loss can be ready before the optimizer has finished.
    torch.tpu.synchronize()
    return (time.perf_counter() - start) / STEPS_PER_ROUND


def launches_alone(_: Any, options: argparse.Namespace) -> float:
    size = SIZES[options.size]
    model = parallel_torch.new_llama(options.layers, size)
    step = parallel_torch.training(model, "alone", parallel_torch.batch_for("alone", size))
    for _ in range(WARM_UP_STEPS):
        step()
    return counts_of(step)["executions"]


def measure(plugin: Any, strategy: str, options: argparse.Namespace) -> dict[str, float]:
    size = SIZES[options.size]
    model = parallel_torch.new_llama(options.layers, size)
    ids = parallel_torch.batch_for(strategy, size)
    theirs = parallel_jax.training(plugin.client, model, strategy, size, ids)
    expected = [theirs() for _ in range(WARM_UP_STEPS)]
    ours = parallel_torch.training(model, strategy, ids)
    losses = [ours() for _ in range(WARM_UP_STEPS)]
    # Both take the same steps from the same weights, but round to bfloat16 in other places.
    torch.testing.assert_close(losses, expected, rtol=1e-2, atol=0)
    counts = counts_of(ours)
    rounds = [(seconds_of(ours), seconds_of(theirs)) for _ in range(options.rounds)]
    return counts | {
        "ours": statistics.median(own for own, _ in rounds),
        "jax": statistics.median(jax for _, jax in rounds),
        "ratio": statistics.median(own / jax for own, jax in rounds),
    }


def main() -> None:
    from gloo_plugin import Plugin

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=list(STRATEGIES))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path("build/bench"), help="a folder")
    options = parser.parse_args()
    alone, rows = plugin_ranks.run_on_ranks(1, Plugin, launches_alone, options), []
    for strategy in options.strategies:
        found = plugin_ranks.run_on_ranks(options.ranks, Plugin, measure, strategy, options)
        launches = f"{found['executions']:g} / {alone:g} = {found['executions'] / alone:.2f}"
        counts = f"{found['collectives']:g}", f"{found['host_meetings']:g}"
        times = (f"{found[name] * 1e3:.0f}" for name in ("ours", "jax"))
        rows.append([STRATEGIES[strategy], launches, *counts, *times, f"{found['ratio']:.2f}"])
    headings = ["A warm step", "Launches / one device's", "Collectives", "Host meetings"]
    table = report.table([*headings, "torch_tpu, ms", "JAX, ms", "Time / JAX's"], rows)
    print(table)
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "parallel.md").write_text(table)


if __name__ == "__main__":
    main()
