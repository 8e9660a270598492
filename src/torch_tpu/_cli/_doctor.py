"""Describes the installation, and tests it in a child process, since a plugin may crash or hang."""

import os
import platform
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from importlib import metadata
from pathlib import Path

import _torch_tpu_probe
from torch_tpu import _C, _text
from torch_tpu._cli import _cache, _full, _scripts, _secrets
from torch_tpu._cli._checks import mesh, quick
from torch_tpu._cli._report import Report

PACKAGES = ("torch-tpu-pjrt", "torch", "xla-cpu-pjrt", "libtpu", "jax")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _describe(report: Report) -> None:
    report.add("Python", f"{platform.python_version()} on {platform.platform()}")
    for package in PACKAGES:
        report.add(package, _version(package))
    count = _torch_tpu_probe.count_tpu_devices()
    report.add(
        "TPU chips", f"{count} devices of {_torch_tpu_probe.tpu_kind()}" if count else "none"
    )
    hint = f". TORCH_TPU_MESH=all makes these {count} one device" if count > 1 else ""
    report.add("Mesh", _text.printable(mesh.requested()) or f"off{hint}")
    for variable in _secrets.variables():
        report.add("Variable", _text.printable(variable))
    report.add("Plugin", _text.printable(os.fsdecode(_C.paths()["plugin"])))
    report.add("Cache", _cache.describe())


def _run_quick_checks(cache: str, report: Report) -> bool:
    variables = _full.cpu_devices() | {"TORCH_TPU_CACHE_DIR": cache}
    code = f"from {quick.__name__} import main; main()"
    remaining, is_healthy = list(quick.CHECKS), True
    with subprocess.Popen(
        [sys.executable, "-c", code], env=os.environ | variables, stdout=subprocess.PIPE, text=True
    ) as child:
        for line in child.stdout or ():
            if not line.startswith(quick.MARK):
                report.add("", line)
                continue
            check, outcome = remaining.pop(0), line.removeprefix(quick.MARK).rstrip()
            report.add(check.__name__.replace("_", " ").capitalize(), outcome)
            if not outcome.startswith("ok"):
                is_healthy = False
                report.add("", quick.CHECKS[check])
    if child.returncode != 0:
        during = f"the check of {remaining[0].__name__.replace('_', ' ')}" if remaining else "exit"
        report.add(
            "FAILED", f"the process crashed or hung during {during} (status {child.returncode})"
        )
        report.add("", quick.CHECKS[remaining[0]] if remaining else "")
    return is_healthy and child.returncode == 0


def _examine(options: Namespace, report: Report) -> bool:
    try:
        _describe(report)
    except (RuntimeError, ValueError) as error:
        report.add("FAILED", str(error))
        return False
    report.add()
    if options.full:
        return _full.run_checks(options.only or list(_full.CHECKS), options.deadline, report)
    with tempfile.TemporaryDirectory() as cache:
        is_healthy = _run_quick_checks(cache, report)
    # A process has its mesh from the start, so this check needs a process of its own.
    if is_healthy and (mesh.requested() or _torch_tpu_probe.count_tpu_devices() > 1):
        return _full.run_checks(["mesh"], quick.SECONDS_PER_CHECK, report, str.capitalize)
    return is_healthy


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--full",
        action="store_true",
        help="run every check, which takes minutes, and save a report",
    )
    full = parser.add_argument_group("with --full")
    full.add_argument(
        "--only",
        nargs="+",
        choices=_full.CHECKS,
        metavar="CHECK",
        help=f"run just these checks, out of: {', '.join(_full.CHECKS)}",
    )
    full.add_argument(
        "--deadline",
        type=_scripts.positive,
        default=180,
        metavar="SECONDS",
        help="stop a check's process after this long (default: %(default)s)",
    )
    full.add_argument(
        "--report",
        type=Path,
        default="torch_tpu_report.txt",
        metavar="FILE",
        help="where to save the report (default: %(default)s)",
    )


def doctor(options: Namespace) -> int:
    """Prints versions, plugin, devices and cache, and tests the device against the CPU."""
    if options.only and not options.full:
        print("--only needs --full", file=sys.stderr)
        return 2
    if not options.full:
        is_healthy = _examine(options, Report())
        success, advice = "All checks passed.", "Please paste all of this output into a bug report."
    else:
        try:
            file = options.report.open("w", encoding="utf-8")
        except OSError as error:
            print(f"Cannot save the report, so choose another --report: {error}", file=sys.stderr)
            return 2
        with file:
            is_healthy = _examine(options, Report(file))
        print(f"\nThe report is in {options.report}.", end="")
        success, advice = "No check failed.", "Please attach it to a bug report."
    print("\n" + (success if is_healthy else advice))
    return 0 if is_healthy else 1
