"""Tells how much of an FSDP2 step's communication runs beside arithmetic, in XLA's schedule.

The programs are compiled for eight H100s, which are GPUs, and are never run.
"""

import argparse
import re
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import parallel_torch
import plugin_ranks
import report
import torch
from deep_sizes import SIZES

from torch_tpu._plan._chips import H100
from torch_tpu._plan._collectives import COMPUTATION, Exchange, exchanges_in
from torch_tpu._plan._compiler import Compiler

CUDA_PACKAGES = Path(__file__).parents[1] / "build" / "h100"
CHIPS = 8
INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = .*? ([a-z][\w\-]*)\((?:%([\w.\-]+))?")
# A matrix product is a call of cuBLAS, or a fusion for Triton.
PRODUCT = re.compile(r'custom_call_target="__cublas|"kind":"__triton\w*gemm')


class Scheduled(NamedTuple):
    """One collective, and what XLA has put between its start and its end."""

    op: str
    sent_bytes: float
    has_arithmetic: bool
    has_product: bool


def collectives_in(hlo: str) -> list[Scheduled]:
    """Reads a scheduled module, whose entry computation lists its instructions in order."""
    lines = hlo.splitlines()
    entry = next(i for i, line in enumerate(lines) if COMPUTATION.match(line) and "ENTRY" in line)

    def exchanges_of(line: str) -> Counter[Exchange]:
        return exchanges_in("\n".join([*lines[: entry + 1], line]), CHIPS)

    found, running = [], {}
    for line in lines[entry + 1 :]:
        if not (instruction := INSTRUCTION.match(line)):
            continue
        name, op, operand = instruction.groups()
        if op in ("fusion", "custom-call"):
            is_product = bool(PRODUCT.search(line))
            for start, collective in running.items():
                has_product = collective.has_product or is_product
                running[start] = collective._replace(has_arithmetic=True, has_product=has_product)
        elif op.endswith("-done"):
            found += [running.pop(operand)] if operand in running else []
        elif op.startswith(("async-", "all-", "reduce-scatter")) and (sent := exchanges_of(line)):
            sent_bytes = sum(kind.sent_bytes * count for kind, count in sent.items())
            collective = Scheduled(next(iter(sent)).op, sent_bytes, False, False)
            if op.endswith("-start") and '"is_sync":true' not in line:
                running[name] = collective
            else:
                found.append(collective)
    assert not running, "a collective has no end"
    return found


def launches_of_a_warm_step(plugin: Any, layers: int, size: str) -> Counter[str]:
    with torch.device("tpu"):
        model = parallel_torch.new_llama(layers, SIZES[size])
    step = parallel_torch.training(model, "fsdp", parallel_torch.batch_for("fsdp", SIZES[size]))
    for _ in range(3):
        torch.tpu.synchronize()
        plugin.launched.clear()
        step()
    torch.tpu.synchronize()
    return plugin.launched


def collectives_of_a_step(layers: int, size: str, optimization_level: int = 0) -> list[Scheduled]:
    from idle_plugin import IdlePlugin

    launches = plugin_ranks.run_on_ranks(CHIPS, IdlePlugin, launches_of_a_warm_step, layers, size)
    # The ranks must not inherit this folder, because JAX would start the plugin in it.
    sys.path.append(str(CUDA_PACKAGES))
    sys.modules.pop("jax_plugins", None)
    found = []
    with closing(Compiler(H100.hosts[CHIPS])) as compiler:
        for stablehlo, count in launches.items():
            if "replica_groups" in stablehlo:
                compiler.compile(stablehlo, range(CHIPS), optimization_level)
                found += count * collectives_in(compiler.optimized_hlo() or "")
    return found


def row(name: str, collectives: list[Scheduled]) -> list[str]:
    total = sum(collective.sent_bytes for collective in collectives)
    cells = [name, str(len(collectives)), f"{total / 1e6:,.0f}"]
    for test in ("has_arithmetic", "has_product"):
        sizes = [collective.sent_bytes for collective in collectives if getattr(collective, test)]
        cells.append(f"{len(sizes) / len(collectives):.0%}, {sum(sizes) / total:.0%}")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--size", choices=SIZES, default="large")
    parser.add_argument("--optimization-level", type=int, default=0, help="0 is XLA's default")
    options = parser.parse_args()
    found = collectives_of_a_step(options.layers, options.size, options.optimization_level)
    rows = [row(op, [c for c in found if c.op == op]) for op in sorted({c.op for c in found})]
    headings = ["A step", "Collectives", "MB from each chip"]
    headings += ["Beside any arithmetic: calls, bytes", "Beside a matrix product: calls, bytes"]
    print(report.table(headings, [*rows, row("All", found)]))


if __name__ == "__main__":
    main()
