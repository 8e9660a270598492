"""Times the workloads on "tpu", on PyTorch's CPU, and in hand-written JAX on the same plugin."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

BACKENDS = ("tpu", "cpu", "jax")
WORKLOADS = ("dispatch", "sync", "mlp", "gpt", "resnet", "decode")
Result = dict[str, Any]


def measure(backend: str, workload: str) -> Result:
    """Each measurement has a process of its own, and starts with nothing compiled."""
    environment = os.environ | {
        "TORCH_TPU_PLUGIN": "cpu" if backend == "tpu" else "",
        "TORCH_TPU_CACHE_DIR": "off",
        "TORCH_TPU_FALLBACK": "error",
    }
    command = [sys.executable, Path(__file__).with_name("measure.py"), backend, workload]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    if process.returncode != 0:
        sys.exit(f"{workload} failed on {backend}:\n{process.stderr}")
    return json.loads(process.stdout)


def compare(workload: str, rounds: int) -> str:
    runs: dict[str, list[Result]] = {backend: [] for backend in BACKENDS}
    # Alternating spreads any drift in the machine's speed over all backends.
    for _ in range(rounds):
        for backend in BACKENDS:
            runs[backend].append(measure(backend, workload))
    for backend in ("tpu", "jax"):
        np.testing.assert_allclose(
            runs[backend][0]["outputs"], runs["cpu"][0]["outputs"], rtol=2e-3, err_msg=backend
        )

    step = {b: min(statistics.median(run["times"]) for run in runs[b]) for b in BACKENDS}
    cold = {b: min(run["cold_seconds"] for run in runs[b]) for b in BACKENDS}
    cells = [
        workload,
        *(f"{step[backend] * 1e3:.3g}" for backend in BACKENDS),
        f"{step['tpu'] / step['cpu']:.2f}",
        f"{step['tpu'] / step['jax']:.2f}",
        f"{cold['tpu']:.1f} / {cold['jax']:.1f}",
        str(runs["tpu"][0]["compilations"]),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(
        "| Workload | tpu, ms | CPU, ms | JAX, ms | tpu / CPU | tpu / JAX "
        "| First 3 steps, s (tpu / JAX) | Compilations |"
    )
    print("|---" * 8 + "|")
    for workload in arguments.workloads:
        print(compare(workload, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
