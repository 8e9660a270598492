"""Times one workload on one backend, and prints the result as JSON. run.py starts it."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import workloads

Step = Callable[[int], Any]

WARMUP_STEPS = 3
MIN_TIMED_STEPS = 5
SECONDS = 3.0


def torch_step(workload: str, device: str) -> Step:
    if workload == "dispatch":
        chain_inputs = workloads.chain_inputs(device)
        return lambda _: workloads.chain(*chain_inputs).cpu()[-1].item()
    if workload == "sync":
        tiny_inputs = workloads.tiny_op_inputs(device)
        return lambda _: workloads.tiny_op(*tiny_inputs).item()
    if workload == "decode":
        model, prompt = workloads.llama(device), workloads.prompt()
        return lambda _: workloads.generate(model, prompt.to(device))
    training = workloads.TRAININGS[workload](device)
    # Reading the loss waits for the whole step, the optimizer included.
    return lambda index: training.step(index).item()


def jax_step(workload: str) -> Step:
    import jax
    from jax._src import xla_bridge
    from xla_plugins import xla_cpu_pjrt

    # The very plugin that "tpu" runs on here, in place of jaxlib's own build of XLA.
    plugin = Path(xla_cpu_pjrt.__file__).with_name("xla_cpu_pjrt.so")
    xla_bridge.register_plugin("plugin", library_path=str(plugin), options={"cpu_device_count": 1})
    jax.config.update("jax_platforms", "plugin")
    import handwritten_jax

    if workload in workloads.TRAININGS:
        return handwritten_jax.train(workload)
    return getattr(handwritten_jax, workload)()


def timed(step: Step, index: int) -> tuple[Any, float]:
    start = time.perf_counter()
    output = step(index)
    return output, time.perf_counter() - start


def measure(backend: str, workload: str) -> dict[str, Any]:
    if backend == "tpu":
        import torch_tpu  # noqa: F401
    step = jax_step(workload) if backend == "jax" else torch_step(workload, backend)
    outputs, warmup = zip(*(timed(step, index) for index in range(WARMUP_STEPS)), strict=True)

    times: list[float] = []
    deadline = time.perf_counter() + SECONDS
    while len(times) < MIN_TIMED_STEPS or time.perf_counter() < deadline:
        times.append(timed(step, WARMUP_STEPS + len(times))[1])
    result = {"outputs": outputs, "cold_seconds": sum(warmup), "times": times}
    return result | (torch.tpu.metrics() if backend == "tpu" else {})


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
