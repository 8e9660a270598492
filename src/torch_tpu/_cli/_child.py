"""Runs one function of `doctor --full` in new processes, and stops them at a deadline."""

import faulthandler
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch._C._distributed_c10d import TCPStore

from torch_tpu._cli._checks import Skipped

Function = Callable[[], str | None]
Variables = dict[str, str]

SECONDS_TO_STOP = 5


@dataclass(frozen=True)
class Outcome:
    #: One of "ok", "skipped", "FAILED", "CRASHED" and "HUNG".
    status: str
    remark: str = ""
    #: After a failure, what each process printed.
    logs: tuple[str, ...] = ()

    @property
    def is_failure(self) -> bool:
        return self.status not in ("ok", "skipped")


def main() -> None:
    """Runs in the child. It calls the function, and writes the outcome to a file."""
    module, name, outcome_file, seconds = sys.argv[1:]
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    # If the parent is killed, a child that hangs must still let go of the chips.
    faulthandler.dump_traceback_later(2 * float(seconds) + SECONDS_TO_STOP, exit=True)
    torch.manual_seed(0)
    try:
        status, remark = "ok", getattr(importlib.import_module(module), name)() or ""
    except Skipped as reason:
        status, remark = "skipped", str(reason)
    except Exception as error:
        traceback.print_exc()
        status, remark = "FAILED", str(error) or type(error).__name__
    Path(outcome_file).write_text(json.dumps([status, remark]))
    sys.exit(status == "FAILED")


class _Child:
    def __init__(self, function: Function, variables: Variables, seconds: float, stem: Path):
        self._log, self._outcome = stem.with_suffix(".log"), stem.with_suffix(".json")
        arguments = [function.__module__, function.__name__, str(self._outcome), str(seconds)]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", f"from {__name__} import main; main()", *arguments],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def outcome(self) -> Outcome:
        code = self.process.poll()
        reported = Outcome(*json.loads(self._outcome.read_text())) if self._has_reported() else None
        if reported and (code == 0 or reported.is_failure):
            return reported
        when = ", while exiting" if reported else ""
        if code is None:
            return Outcome("HUNG", f"stopped at the deadline{when}")
        return Outcome("CRASHED", f"status {code}{when}")

    def _has_reported(self) -> bool:
        return self._outcome.exists() and self._outcome.stat().st_size > 0

    def log(self) -> str:
        return self._log.read_text(errors="replace")


def _wait(children: Sequence[_Child], seconds: float) -> None:
    """Waits for all to end, or for one to fail, since the others would then wait for that one."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        codes = [child.process.poll() for child in children]
        if None not in codes or any(codes):
            return
        time.sleep(0.05)


def _stop(children: Sequence[_Child]) -> None:
    """Returns only when every child is gone, because the next check needs the chips."""
    for child in children:
        child.process.terminate()
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(SECONDS_TO_STOP)
        child.process.kill()
        child.process.wait()


def run(function: Function, environments: Sequence[Variables], seconds: float) -> Outcome:
    """Calls `function` in one process for each environment, and returns the worst outcome."""
    children: list[_Child] = []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank, variables in enumerate(environments):
                children.append(_Child(function, variables, seconds, Path(folder, str(rank))))
            _wait(children, seconds)
            outcomes = [child.outcome() for child in children]
        finally:
            _stop(children)
        # A rank that failed or crashed is the reason why the others were still waiting.
        order = ["CRASHED", "FAILED", "HUNG", "skipped", "ok"]
        worst = min(outcomes, key=lambda outcome: order.index(outcome.status))
        logs = tuple(child.log() for child in children) if worst.is_failure else ()
    return Outcome(worst.status, worst.remark, logs)


@contextmanager
def as_ranks(count: int, variables: Variables) -> Iterator[list[Variables]]:
    """Yields the environment that torchrun would give each rank, and serves the ranks' store."""
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
    shared = variables | {
        "MASTER_ADDR": host,
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "GROUP_RANK": "0",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
    }
    yield [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
