"""Holds one workload on one backend, and answers each line of input with a line of JSON."""

import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch_backends
from torch_backends import Step

COLD_STEPS = 3
FAMILIES = {
    "ours": torch_backends.Ours,
    "cpu": torch_backends.Cpu,
    "torchtpu": torch_backends.TorchTpu,
    "torchxla": torch_backends.TorchXla,
}


def peak_resident_bytes() -> int:
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024


class Worker:
    def __init__(self, backend: str, workload: str) -> None:
        family, _, mode = backend.partition("-")
        on_tpu = os.environ["PJRT_DEVICE"] == "TPU"
        if family == "jax":
            from jax_workloads import Jax

            self.backend: Any = Jax(on_tpu)
        elif backend == "deep-jax":
            from deep_jax import DeepJax

            self.backend = DeepJax(on_tpu, int(os.environ.get("TORCH_TPU_CPU_DEVICES", 1)))
        elif family == "deep":
            from deep_torch import Deep

            self.backend = Deep(mode)
        else:
            self.backend = FAMILIES[family](mode)
        self.step: Step = self.backend.prepare(workload)
        self.steps_taken = 0

    def timed_step(self) -> tuple[Any, float]:
        start = time.perf_counter()
        output = self.step(self.steps_taken)
        self.steps_taken += 1
        return output, time.perf_counter() - start

    def start(self) -> dict[str, Any]:
        outputs, times = zip(*(self.timed_step() for _ in range(COLD_STEPS)), strict=True)
        peak = peak_resident_bytes()
        # Reset the peak of resident memory, which until now mostly measures the compiler.
        Path("/proc/self/clear_refs").write_text("5")
        return {
            "outputs": outputs,
            "cold_seconds": sum(times),
            "first_seconds": times[0],
            "peak_resident_bytes": peak,
        }

    def time(self, seconds: float) -> dict[str, Any]:
        # Discard one step, because the processor's caches still hold another backend's data.
        self.timed_step()
        start = time.process_time()
        deadline, times = time.perf_counter() + seconds, []
        while len(times) < 2 or time.perf_counter() < deadline:
            times.append(self.timed_step()[1])
        return {"times": times, "processor_seconds": (time.process_time() - start) / len(times)}

    def finish(self) -> dict[str, Any]:
        return {
            "compilations": self.backend.compilations(),
            "peak_resident_bytes": peak_resident_bytes(),
            "peak_device_bytes": self.backend.peak_device_bytes(self.step),
        }


def main() -> None:
    # Standard input is a socket, and we answer on it, because libraries print to standard output.
    answers = os.fdopen(0, "w")
    worker = Worker(*sys.argv[1:])
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, method)(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
