"""Times the workloads on every backend, and writes the results as JSON, tables and a chart."""

import argparse
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import environments
import models
import numpy as np
import report
from workloads import WORKLOADS, Formula, Generation, Training

Result = dict[str, Any]
EAGER = ["ours-eager", "jax", "cpu-eager", "torchtpu-fused", "torchxla-lazy"]
COMPILED = ["ours-compiled", "cpu-compiled", "torchtpu-compiled-fused", "torchxla-compiled"]
OP_BY_OP = ["torchtpu-eager", "torchxla-eager"]
BACKENDS = [*EAGER, *COMPILED, *OP_BY_OP]


def backends_for(workload: str) -> list[str]:
    """Returns every backend for the main workloads, and only the relevant ones for the others."""
    if workload in ("mlp", "gpt", "resnet"):
        return BACKENDS
    if isinstance(WORKLOADS[workload], Formula):
        return EAGER + OP_BY_OP
    if workload.startswith("gpt2"):
        return EAGER[:3]
    backends = EAGER + ["ours-compiled"] * (workload != "decode-dynamic")
    # Without bfloat16 instructions, PyTorch's CPU takes ten seconds a step.
    return [b for b in backends if (b, workload) != ("cpu-eager", "gpt-bf16")]


class Failure(Exception):
    pass


class Process:
    """A worker process. The constructor waits until the worker has taken its first steps."""

    def __init__(self, backend: str, workload: str, cache: Path, timeout: float) -> None:
        self.log = cache.with_suffix(".log")
        ours, theirs = socket.socketpair()
        ours.settimeout(timeout)
        self.channel = ours.makefile("rw")
        with self.log.open("w") as log, ours, theirs:
            self.child = subprocess.Popen(
                [*environments.command_for(backend), workload],
                env=environments.variables_for(backend, cache),
                stdin=theirs,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        self.first_steps = self.ask("start")

    def ask(self, *request: Any) -> Result:
        try:
            print(json.dumps(request), file=self.channel, flush=True)
            return json.loads(self.channel.readline())
        except TimeoutError:
            self.close()
            raise Failure("does not finish") from None
        except (ConnectionError, json.JSONDecodeError):
            self.close()
            errors = [line for line in self.log.read_text().splitlines() if "Error" in line]
            raise Failure(errors[-1][:300] if errors else "its process died") from None

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.child.pid, signal.SIGKILL)
        self.child.wait()


def measure(workload: str, backends: list[str], options: Any, folder: Path) -> dict[str, Result]:
    """Times the backends in short alternating rounds, so that drift affects all of them alike."""
    results: dict[str, Result] = {backend: {"round_seconds": []} for backend in backends}
    running: dict[str, Process] = {}
    for remaining in reversed(range(options.rounds)):
        for backend, result in results.items():
            if "failure" in result:
                continue
            try:
                if backend not in running:
                    cache = folder / backend
                    running[backend] = Process(backend, workload, cache, options.timeout)
                    result |= running[backend].first_steps | result
                times = running[backend].ask("time", options.seconds)["times"]
                result["round_seconds"].append(statistics.median(times))
                if remaining == 0:
                    result |= running[backend].ask("finish")
                # Only one process at a time can hold a chip.
                if remaining == 0 or environments.ON_TPU:
                    running.pop(backend).close()
            except Failure as failure:
                result["failure"] = str(failure)

    if "cold_seconds" in results.get("ours-eager", {}):
        again = Process("ours-eager", workload, folder / "ours-eager", options.timeout)
        results["ours-eager"]["cached_seconds"] = again.first_steps["cold_seconds"]
        again.close()
    return results


def check_agreement(workload: str, results: dict[str, Result]) -> None:
    """Marks a backend as failed if its outputs differ from the reference's.

    Tokens must be equal. Losses get a tolerance, because rounding errors grow from step to step.
    """
    kind = WORKLOADS[workload]
    is_narrow = isinstance(kind, Training) and kind.in_bfloat16
    tolerance = 0 if isinstance(kind, Generation) else 1e-2 if is_narrow else 2e-3
    reference = "cpu-eager" if "cpu-eager" in results else "jax"
    expected = results.get(reference, {}).get("outputs")
    for result in results.values():
        outputs = result.get("outputs")
        if expected and outputs and not np.allclose(outputs, expected, rtol=tolerance):
            result["failure"] = f"its results differ from those of {reference}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="of timing in each round")
    parser.add_argument("--timeout", type=float, default=100, help="seconds for the first steps")
    parser.add_argument("--output", type=Path, default=Path("build/bench"), help="a folder")
    options = parser.parse_args()
    if any(workload.startswith("gpt2") for workload in options.workloads):
        models.gpt2()  # Downloads the model for the workers, which have no network.

    # Workloads that are not run keep their results from before.
    results = report.read(options.output)
    for workload in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            backends = options.backends or backends_for(workload)
            results[workload] = measure(workload, backends, options, Path(folder))
        check_agreement(workload, results[workload])
        print(report.details(workload, results[workload]), flush=True)
        report.write(results, options.output)
    ours = (
        r for w in options.workloads for name, r in results[w].items() if name.startswith("ours")
    )
    sys.exit(any("failure" in result for result in ours))


if __name__ == "__main__":
    main()
