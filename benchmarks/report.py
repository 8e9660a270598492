"""Turns the results of run.py into tables and a chart."""

import json
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Result = dict[str, Any]
Results = dict[str, dict[str, Result]]
# The chart shows each peer in its fastest mode, and torch_tpu in its default mode.
CHARTED = {
    "ours-eager": ("torch_tpu, eager", "#1a73e8"),
    "torchtpu": ("Google's TorchTPU", "#9aa0a6"),
    "torchxla": ("PyTorch/XLA", "#d5c7a8"),
}


def ratio(result: Result, reference: Result | None) -> float | None:
    """Returns the median of the rounds' time ratios, which cancels drift in the machine's speed."""
    if not reference or "failure" in result or "failure" in reference:
        return None
    pairs = zip(result["round_seconds"], reference["round_seconds"], strict=True)
    return statistics.median(ours / theirs for ours, theirs in pairs)


def cell(number: float | None, form: str, scale: float = 1) -> str:
    return "" if number is None else format(number * scale, form)


def table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:], ""])


def details(workload: str, results: dict[str, Result]) -> str:
    rows = []
    for backend, result in results.items():
        if "failure" in result:
            rows.append([backend, result["failure"].replace("|", "/")])
            continue
        rounds = result["round_seconds"]
        rows.append(
            [
                backend,
                cell(statistics.median(rounds), ".4g", 1e3),
                cell((max(rounds) - min(rounds)) / statistics.median(rounds), ".0%"),
                cell(ratio(result, results.get("jax")), ".2f"),
                cell(ratio(result, results.get("cpu-eager")), ".2f"),
                cell(result["compilations"], "d"),
                cell(result["cold_seconds"], ".2f"),
                cell(result.get("cached_seconds"), ".2f"),
                cell(result["peak_device_bytes"], ".1f", 2**-20),
                cell(result["peak_resident_bytes"], ".0f", 2**-20),
            ]
        )
    times = [f"`{workload}`", "ms", "Spread", "/ JAX", "/ CPU", "Compilations"]
    return table([*times, "Cold, s", "From disk, s", "Device, MiB", "Process, MiB"], rows)


def best_ratio(family: str, results: dict[str, Result]) -> float | None:
    members = (result for name, result in results.items() if name.startswith(family))
    return min(filter(None, (ratio(result, results["jax"]) for result in members)), default=None)


def chart(results: Results, path: Path) -> None:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    for place, (family, (label, color)) in enumerate(CHARTED.items()):
        ratios = [best_ratio(family, by_backend) for by_backend in results.values()]
        positions = [index + (place - 1) * 0.28 for index in range(len(results))]
        bars = axes.bar(positions, [r or 0 for r in ratios], 0.28, label=label, color=color)
        axes.bar_label(bars, [cell(r, ".2f") or "fails" for r in ratios], fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", zorder=0)
    axes.set_xticks(range(len(results)), list(results))
    axes.set_ylabel("Step time / hand-written JAX")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def read(folder: Path) -> Results:
    path = folder / "results.json"
    return json.loads(path.read_text()) if path.exists() else {}


def write(results: Results, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(results, indent=1))
    (folder / "results.md").write_text("\n".join(details(*pair) for pair in results.items()))
    trainings = {
        name: by for name, by in results.items() if by.get("jax", {}).get("peak_device_bytes")
    }
    if trainings:
        chart(trainings, folder / "results.png")
