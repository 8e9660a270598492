"""Measures a mesh of eight devices: its cost beside JAX, its balance, and what its chips send."""

import argparse
import os
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import mesh_traffic
import report
from mesh_traffic import CHIPS, sent_bytes
from run import Process
from transformers import LlamaConfig

from torch_tpu._plan._collectives import Exchange

CUDA_PACKAGES = Path(__file__).parents[1] / "build" / "h100"
WORKLOAD = "train-8-medium"
BATCH, LENGTH = 8, 1024
FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "tie_word_embeddings",
)
MODELS = {
    "Llama 3 8B": (128256, 4096, 14336, 32, 32, 8, False),
    "SmolLM2-135M": (49152, 576, 1536, 30, 9, 3, True),
}


def config_of(name: str) -> LlamaConfig:
    return LlamaConfig(**dict(zip(FIELDS, MODELS[name], strict=True)))


def cost_of(backend: str, options: Any) -> tuple[float, float]:
    """Returns a step's processor time in ms, and the process's peak memory in MB."""
    with tempfile.TemporaryDirectory() as folder:
        process = Process(backend, WORKLOAD, Path(folder, "cache"), options.timeout)
        rounds = [process.ask("time", 0)["processor_seconds"] for _ in range(options.rounds)]
        peak = max(r["peak_resident_bytes"] for r in (process.first_steps, process.ask("finish")))
        process.close()
    return 1e3 * statistics.median(rounds), peak / 1e6


def cost(options: Any) -> str:
    names = "Processor time of a step, ms", "Peak memory, MB"
    figures = zip(names, cost_of("deep-eager", options), cost_of("deep-jax", options), strict=True)
    rows = [[name, f"{ours:.0f}", f"{jax:.0f}", f"{ours / jax:.2f}"] for name, ours, jax in figures]
    return report.table(["Cost", "torch_tpu", "JAX", "Ratio"], rows)


def balance(_: Any) -> str:
    rows = []
    for name in MODELS:
        shares = mesh_traffic.fullest_shares(config_of(name), BATCH, LENGTH)
        rows.append([name, *(f"{share:.3f}" for share in shares)])
    return report.table(["Fullest device / an eighth", "After forward", "After a step"], rows)


def totals(exchanges: Counter[Exchange]) -> list[str]:
    return [f"{sent_bytes(exchanges) / 1e6:,.1f}", str(exchanges.total())]


def training(_: Any) -> str:
    exchanges, textbook = mesh_traffic.training_step(config_of("Llama 3 8B"), BATCH, LENGTH)
    parts = {
        op: Counter({kind: count for kind, count in exchanges.items() if kind.op == op})
        for op in sorted({kind.op for kind in exchanges})
    }
    rows = [
        [name, *totals(part), f"{sent_bytes(part) / textbook:.3f}"]
        for name, part in (parts | {"All": exchanges}).items()
    ]
    return report.table(["A step", "MB from each chip", "Arrays", "Over textbook FSDP"], rows)


def decoding(_: Any) -> str:
    config, rows = config_of("Llama 3 8B"), []
    for cache in ("dynamic", "static"):
        for batch in (1, BATCH):
            exchanges = mesh_traffic.decoded_token(config, batch, LENGTH, cache)
            large = mesh_traffic.more_than_activations(exchanges, config, batch)
            names = ", ".join(f"{e.op} of {e.dtype}{list(e.shape)}" for e in large)
            rows.append([f"Batch {batch}, {cache} cache", *totals(exchanges), names or "None"])
    return report.table(["A token", "MB from each chip", "Arrays", "Weights or caches sent"], rows)


PARTS = {part.__name__: part for part in (cost, balance, training, decoding)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--timeout", type=float, default=300, help="seconds for the first steps")
    parser.add_argument("--output", type=Path, default=Path("build/bench"), help="a folder")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    os.environ.update(TORCH_TPU_MESH="all", TORCH_TPU_CPU_DEVICES=str(CHIPS))
    # The workers must not inherit this folder, because JAX would start the plugin in it.
    sys.path.append(str(CUDA_PACKAGES))
    for part in options.parts:
        table = PARTS[part](options)
        print(table, flush=True)
        (options.output / f"mesh-{part}.md").write_text(table)


if __name__ == "__main__":
    main()
