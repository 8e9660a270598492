"""Measures what a TPU's user waits for: the compiler and the host, on deep models and long loops.

The models are thin, so that this machine's slow arithmetic hides neither.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

import report
from deep_sizes import NEW_TOKENS
from matplotlib.figure import Figure
from run import Process, Result
from worker import COLD_STEPS

EAGER, COMPILED, REPLAYED, CPU, JAX = (
    f"deep-{mode}" for mode in ("eager", "compiled", "replayed", "cpu", "jax")
)
DEPTHS = {"train": (2, 8, 32, 80), "decode": (2, 8, 32, 80)}
GROWTH = {"opt": 200, "fill": 30, "rnn": 10, "lstm": 20, "stack": 200}
# A workload on a backend.
Run = tuple[str, str]


def measure(runs: list[Run], options: Any, rounds: int) -> dict[Run, Result]:
    """Starts each run with an empty cache, and then times the runs in alternating rounds."""
    with tempfile.TemporaryDirectory() as folder:
        processes = {
            run: Process(run[1], run[0], Path(folder, "".join(run)), options.timeout)
            for run in runs
        }
        results = {run: p.first_steps | {"round_seconds": []} for run, p in processes.items()}
        for _ in range(rounds):
            for run, process in processes.items():
                times = process.ask("time", options.seconds)["times"]
                results[run]["round_seconds"].append(statistics.median(times))
        for process in processes.values():
            process.close()
    return results


def start_up(result: Result) -> float:
    """Returns how much longer the first steps take than warm ones."""
    return result["cold_seconds"] - COLD_STEPS * min(result["round_seconds"])


def chart(seconds: dict[Run, float], path: Path) -> None:
    figure = Figure(figsize=(8, 3), layout="constrained")
    titles = {"train": "Training", "decode": f"Generating {NEW_TOKENS} tokens"}
    for axes, (job, depths) in zip(figure.subplots(1, 2), DEPTHS.items(), strict=True):
        for backend, label, color in [
            (EAGER, "torch_tpu, unchanged model", "#1a73e8"),
            (JAX, "JAX, written with a scan", "#5f6368"),
        ]:
            times = [seconds[f"{job}-{depth}-thin", backend] for depth in depths]
            axes.plot(depths, times, "o-", label=label, color=color)
        axes.set(title=titles[job], xlabel="Layers", ylabel="Start-up, s", xticks=depths)
        axes.set_ylim(0, 1.2 * axes.get_ylim()[1])
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def row(name: str, seconds: float, reference: float, ratio: float | None = None) -> list[str]:
    return [name, f"{seconds:.3g}", f"{reference:.3g}", f"{ratio or seconds / reference:.2f}"]


def cold_rows(options: Any) -> list[list[str]]:
    runs = [
        (f"{job}-{depth}-thin", backend)
        for job, depths in DEPTHS.items()
        for depth in depths
        for backend in (EAGER, JAX)
    ]
    seconds = {run: start_up(measure([run], options, rounds=1)[run]) for run in runs}
    chart(seconds, options.output / "depth.png")
    pairs = {
        "Training, 80 layers / 2": (("train-80-thin", EAGER), ("train-2-thin", EAGER)),
        "Training, 80 layers / JAX": (("train-80-thin", EAGER), ("train-80-thin", JAX)),
        "Generating, 32 layers / 2": (("decode-32-thin", EAGER), ("decode-2-thin", EAGER)),
        "Generating, 32 layers / JAX": (("decode-32-thin", EAGER), ("decode-32-thin", JAX)),
    }
    return [row(f"Start-up: {name}", seconds[a], seconds[b]) for name, (a, b) in pairs.items()]


def growth_rows(options: Any) -> list[list[str]]:
    rows = []
    for kind, count in GROWTH.items():
        runs = [(f"{kind}-{size}", EAGER) for size in (10 * count, count)]
        seconds = [measure([run], options, rounds=0)[run]["first_seconds"] for run in runs]
        rows.append(row(f"First step: {runs[0][0]} / {runs[1][0]}", *seconds))
    return rows


def warm_rows(options: Any) -> list[list[str]]:
    groups = {
        "train-80-thin": [EAGER, REPLAYED, CPU],
        "decode-32-thin": [EAGER, COMPILED, REPLAYED, CPU],
        "train-30-real": [EAGER],
    }
    rows = []
    for workload, backends in groups.items():
        runs = [(workload.replace("thin", "empty") if b == CPU else workload, b) for b in backends]
        results = measure([*runs, (workload, JAX)], options, options.rounds)
        jax = results[workload, JAX]
        for run in runs:
            seconds = (statistics.median(r["round_seconds"]) for r in (results[run], jax))
            rows.append(
                row(f"Warm: {run[0]}, {run[1]} / JAX", *seconds, report.ratio(results[run], jax))
            )
    return rows


PARTS = {"cold": cold_rows, "growth": growth_rows, "warm": warm_rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.5, help="of timing in each round")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for the first steps")
    parser.add_argument("--output", type=Path, default=Path("build/bench"), help="a folder")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    for part in options.parts:
        table = report.table(["Ratio", "Seconds", "Against", "Ratio"], PARTS[part](options))
        print(table, flush=True)
        (options.output / f"depth-{part}.md").write_text(table)


if __name__ == "__main__":
    main()
