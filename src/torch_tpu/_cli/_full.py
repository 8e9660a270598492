"""Lists the checks of `doctor --full`, and runs them one at a time.

Only one process can hold a TPU's chips, so this process never starts the device.
"""

import os
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import _torch_tpu_probe
from torch_tpu import _C, _text, _tpu
from torch_tpu._cli import _child
from torch_tpu._cli._checks import cache, collectives, memory, mesh, ops, padding, pallas, quick
from torch_tpu._cli._report import Report

# Without chips, this many processes are the fewest that make subgroups.
RANKS_WITHOUT_CHIPS = 4
LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


@dataclass(frozen=True)
class Check:
    #: Each step runs in a new process, and the steps share a disk cache.
    steps: Sequence[_child.Function]
    advice: str
    on_every_chip: bool = False
    needs_mesh: bool = False


NO_SETTING = "No setting gets round this."
UNFUSED = "TORCH_TPU_MODE=per_op gets round a fault in fusion. Otherwise, avoid that op or dtype."
UNPADDED = "TORCH_TPU_BUCKETS=off gets round this, at the cost of a compilation for each shape."
OVER_GLOO = "TORCH_TPU_TRANSPORT=gloo works without the plugin's collectives, slowly."
CHECKS = {
    "devices": Check([quick.devices], quick.CHECKS[quick.devices]),
    "transfers": Check([quick.transfers], f"{NO_SETTING} {quick.WRONG}"),
    "layouts": Check([quick.layouts], f"{NO_SETTING} {quick.WRONG}"),
    "floats": Check([ops.floats], UNFUSED),
    "integers": Check([ops.integers], UNFUSED),
    "complex64": Check([ops.complex64], UNFUSED),
    "float64": Check([ops.float64], f"{NO_SETTING} Use float32, or keep float64 on the CPU."),
    "int64": Check([ops.int64], f"{NO_SETTING} Use int32, or keep large integers on the CPU."),
    "donation": Check([quick.donation], f"{NO_SETTING} Do not trust updates in place."),
    "training": Check([quick.training], quick.CHECKS[quick.training]),
    "padding": Check([padding.values], UNPADDED),
    "padded-random": Check([padding.random_draws], UNPADDED),
    "cache": Check([cache.write, cache.read], quick.CHECKS[quick.disk_cache]),
    "out-of-memory": Check(
        [memory.out_of_memory], f"{NO_SETTING} Restart a job that has run out of memory."
    ),
    "pallas": Check([pallas.kernel], f"{NO_SETTING} Write the op in PyTorch or in plain JAX."),
    "mesh": Check(
        [mesh.partitioned],
        "Leave TORCH_TPU_MESH unset, and use torchrun with DDP or FSDP.",
        needs_mesh=True,
    ),
    "threads": Check([quick.collective], "Use one process for each chip, as torchrun does."),
    "collectives": Check([collectives.all_chips], OVER_GLOO, on_every_chip=True),
    "subgroups": Check([collectives.subgroups], OVER_GLOO, on_every_chip=True),
    "send-recv": Check([collectives.send_and_receive], OVER_GLOO, on_every_chip=True),
}


def cpu_devices() -> _child.Variables:
    """Gives the CPU plugin a second device, unless the user's mesh says how many it needs."""
    return {} if mesh.requested() else {"TORCH_TPU_CPU_DEVICES": "2"}


def _chip_count() -> int:
    if chips := _torch_tpu_probe.count_tpu_devices():
        return chips if mesh.requested() else _tpu.device_count()
    return RANKS_WITHOUT_CHIPS


def _run_step(check: Check, step: _child.Function, cache: str, seconds: float) -> _child.Outcome:
    variables = {k: v for k, v in os.environ.items() if k not in LAUNCHER_VARIABLES}
    # An op that fell back to the CPU would agree with the CPU, and prove nothing.
    variables |= {"TORCH_TPU_FALLBACK": "error", "TORCH_TPU_CACHE_DIR": cache}
    if check.needs_mesh:
        variables["TORCH_TPU_MESH"] = mesh.requested() or "all"
    if not check.on_every_chip:
        return _child.run(step, [cpu_devices() | variables], seconds)
    # A process for each chip is the alternative to a mesh.
    with _child.as_ranks(_chip_count(), variables | {"TORCH_TPU_MESH": "off"}) as environments:
        return _child.run(step, environments, seconds)


def _run_check(check: Check, seconds: float) -> _child.Outcome:
    with tempfile.TemporaryDirectory() as folder:
        for step in check.steps:
            outcome = _run_step(check, step, folder if _C.paths()["cache"] else "off", seconds)
            if outcome.status != "ok":
                break
    return outcome


def run_checks(
    names: Sequence[str], seconds: float, report: Report, title: Callable[[str], str] = str
) -> bool:
    """Adds each outcome to the report as it comes, and returns whether none was a failure."""
    failures = {}
    for name in names:
        start = time.perf_counter()
        outcome = _run_check(CHECKS[name], seconds)
        summary = f"{outcome.status} in {_text.duration(time.perf_counter() - start)}"
        report.add(title(name), f"{summary}: {outcome.remark}" if outcome.remark else summary)
        if outcome.is_failure:
            failures[name] = outcome
            report.add("", CHECKS[name].advice)
            if name == "devices":
                report.add("", "The other checks need a device, so they were not run.")
                break
    for name, outcome in failures.items():
        for rank, log in enumerate(outcome.logs):
            report.add()
            report.add(title(name), f"Output of process {rank}:")
            report.add("", log or "(none)")
    return not failures
