"""The commands that run a user's script."""

import atexit
import json
import math
import os
import re
import runpy
import subprocess
import sys
from argparse import REMAINDER, ArgumentParser, ArgumentTypeError, Namespace
from collections import Counter
from contextlib import ExitStack, nullcontext, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_tpu import _plan, _tpu, xla_compat
from torch_tpu._plan._chips import CHIPS, topology_for
from torch_tpu._plan._files import spare_files
from torch_tpu._plan._report import comparison

JSON_REPORT = re.compile(r"^\{$.*?^\}$", re.MULTILINE | re.DOTALL)


class _StepLimitReached(BaseException):
    """Stops the script. It is a BaseException so that `except Exception` does not catch it."""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"must be a positive integer, but is {text!r}")
    return int(text)


def _positives(text: str) -> list[int]:
    return [positive(part.strip()) for part in text.split(",")]


def _existing(text: str) -> str:
    if not Path(text).exists():
        raise ArgumentTypeError(f"{text!r} does not exist")
    return text


def _add_script(parser: ArgumentParser) -> None:
    parser.add_argument("script", type=_existing, help="a Python file")
    parser.add_argument("arguments", nargs=REMAINDER, help="the script's own")


def _add_report_options(parser: ArgumentParser, steps: int | None) -> None:
    parser.add_argument(
        "--steps",
        type=positive,
        default=steps,
        metavar="N",
        help=f"stop after N optimizer steps (default: {steps or 'never'})",
    )
    parser.add_argument(
        "--json", action="store_true", help="print JSON, and the script's output to stderr"
    )


def _run_script(options: Namespace) -> None:
    """Runs the script with the `sys.argv` and `sys.path` that `python script.py` would give it."""
    sys.argv = [options.script, *options.arguments]
    sys.path.insert(0, str(Path(options.script).resolve().parent))
    try:
        runpy.run_path(options.script, run_name="__main__")
    except SystemExit as exit:
        if exit.code:
            raise


def _run_for_report(options: Namespace) -> None:
    steps: Counter[int] = Counter()

    def count(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        steps[id(optimizer)] += 1
        if steps[id(optimizer)] == options.steps:
            raise _StepLimitReached

    output = redirect_stdout(sys.stderr) if options.json else nullcontext()
    with output, register_optimizer_step_post_hook(count), suppress(_StepLimitReached):
        _run_script(options)


def _show(report: Any, options: Namespace) -> None:
    print(json.dumps(report.to_dict(), indent=2) if options.json else report)


def add_plan_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--chip", required=True, choices=CHIPS)
    several = parser.add_mutually_exclusive_group()
    several.add_argument(
        "--mesh", metavar="SHAPE", help="plan one host as a mesh: all, or a shape such as data=8"
    )
    several.add_argument(
        "--world-size",
        type=_positives,
        default=[1],
        metavar="N",
        help="plan the first of N ranks. A list such as 8,64,256 gives a table of sizes",
    )
    _add_report_options(parser, steps=1)
    _add_script(parser)


def _simulate_mesh(shape: str, chip: str) -> None:
    """Gives this process a mesh of the CPU plugin's devices, whatever chips the machine has."""
    _tpu.set_mesh(shape)
    sizes = [int(size) for size in re.findall(r"=\s*(\d+)", shape)]
    devices = max(CHIPS[chip].hosts) if shape.lower() == "all" else math.prod(sizes)
    topology_for(chip, devices)
    os.environ.update(
        TORCH_TPU_MESH=shape, TORCH_TPU_PLUGIN="cpu", TORCH_TPU_CPU_DEVICES=str(devices)
    )


def _compare_sizes(options: Namespace) -> int:
    """Plans each size in a new process, because a script and its imports expect to run once."""
    plans = []
    for world_size in options.world_size:
        command = [sys.executable, "-m", "torch_tpu", "plan", "--json", f"--chip={options.chip}"]
        command += [f"--world-size={world_size}", f"--steps={options.steps}"]
        command += [options.script, *options.arguments]
        finished = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        if finished.returncode:
            print(f"the plan for {world_size} ranks has failed", file=sys.stderr)
            return 1
        # The script's exit handlers and child processes can print around the report.
        plans.append(json.loads(JSON_REPORT.findall(finished.stdout)[-1]))
    print(json.dumps(plans, indent=2) if options.json else comparison(plans))
    return 0


def plan(options: Namespace) -> int:
    """Tells whether a script fits on a TPU, without one."""
    if len(options.world_size) > 1:
        return _compare_sizes(options)
    if options.mesh:
        try:
            _simulate_mesh(options.mesh, options.chip)
        except ValueError as error:
            print(error, file=sys.stderr)
            return 2
    # Protect files until exit: the script's threads and exit handlers can save after the plan.
    until_exit = ExitStack()
    until_exit.enter_context(spare_files())
    atexit.register(until_exit.close)
    with _plan.plan(options.chip, world_size=options.world_size[0]) as report:
        _run_for_report(options)
    _show(report, options)
    return 0


def add_explain_arguments(parser: ArgumentParser) -> None:
    _add_report_options(parser, steps=None)
    _add_script(parser)


def explain(options: Namespace) -> int:
    """Runs a script, and lists its compilations, cuts, host reads and fallbacks."""
    try:
        with _tpu.explain() as report:
            _run_for_report(options)
    finally:
        # Print the report after Ctrl-C too, which is how a slow job tends to end.
        _show(report, options)
    return 0


def add_run_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--xla-compat", action="store_true", help="it was written for PyTorch/XLA")
    _add_script(parser)


def run(options: Namespace) -> int:
    """Runs a script with the tpu device loaded."""
    if options.xla_compat:
        xla_compat.install()
    _run_script(options)
    return 0
