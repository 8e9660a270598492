"""Describes the installation, and tests it in a child process, since a plugin may crash or hang."""

import os
import platform
import subprocess
import sys
import tempfile
from argparse import Namespace
from importlib import metadata

import _torch_tpu_probe
from torch_tpu import _C, _text
from torch_tpu._cli import _cache, _self_test

PACKAGES = ("torch-tpu-pjrt", "torch", "xla-cpu-pjrt", "libtpu")
VARIABLES = ("TORCH_TPU_", "TPU_", "LIBTPU_", "XLA_", "PJRT_")
REPORT = "Please paste all of this output into a bug report."


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _show(topic: str, text: str) -> None:
    print(f"{topic:<16}{text}", flush=True)


def _describe() -> None:
    _show("Python", f"{platform.python_version()} on {platform.platform()}")
    for package in PACKAGES:
        _show(package, _version(package))
    count = _torch_tpu_probe.count_tpu_devices()
    _show("TPU chips", f"{count} devices of {_torch_tpu_probe.tpu_kind()}" if count else "none")
    for name in sorted(name for name in os.environ if name.startswith(VARIABLES)):
        _show("Variable", _text.printable(f"{name}={os.environ[name]}"))
    _show("Plugin", _text.printable(os.fsdecode(_C.paths()["plugin"])))
    _show("Cache", _cache.describe())


def _run_checks(cache: str) -> bool:
    variables = {"TORCH_TPU_CPU_DEVICES": "2", "TORCH_TPU_CACHE_DIR": cache}
    code = f"from {_self_test.__name__} import main; main()"
    remaining, is_healthy = list(_self_test.CHECKS), True
    with subprocess.Popen(
        [sys.executable, "-c", code], env=os.environ | variables, stdout=subprocess.PIPE, text=True
    ) as child:
        for line in child.stdout or ():
            if not line.startswith(_self_test.MARK):
                print(line, end="")
                continue
            check, outcome = remaining.pop(0), line.removeprefix(_self_test.MARK).rstrip()
            _show(check.__name__.replace("_", " ").capitalize(), outcome)
            if not outcome.startswith("ok"):
                is_healthy = False
                _show("", _self_test.CHECKS[check])
    if child.returncode != 0:
        during = f"the check of {remaining[0].__name__.replace('_', ' ')}" if remaining else "exit"
        _show("FAILED", f"the process crashed or hung during {during} (status {child.returncode})")
        _show("", _self_test.CHECKS[remaining[0]] if remaining else "")
    return is_healthy and child.returncode == 0


def doctor(_: Namespace) -> int:
    """Prints versions, plugin, devices and cache, and tests the device against the CPU."""
    try:
        _describe()
    except (RuntimeError, ValueError) as error:
        _show("FAILED", str(error))
        return 1
    print()
    with tempfile.TemporaryDirectory() as cache:
        is_healthy = _run_checks(cache)
    print("\n" + ("All checks passed." if is_healthy else REPORT))
    return 0 if is_healthy else 1
