"""Runs a function in a new process, without paying for Python's imports each time.

The process is forked from a server that has imported `preloaded.py` and has not started the
device. So the process starts its own device, under the variables that it is given. A test of
what happens during `import torch_tpu`, or at the interpreter's exit, needs `support.run_python`.
"""

import atexit
import functools
import multiprocessing
import os
import pickle
import runpy
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from multiprocessing import connection, forkserver
from pathlib import Path
from typing import Any
from unittest import mock

from support import TIMEOUT_SECONDS, environment_with, loopback_store, suite_variables


@dataclass
class Finished:
    value: Any
    stdout: str
    stderr: str


def fork(function, *arguments, **variables):
    """Calls `function` in a process whose environment is `environment_with(**variables)`."""
    (finished,) = _run_together(function, arguments, [environment_with(**variables)])
    return finished


def fork_python(code, **variables):
    return fork(_run_code, textwrap.dedent(code), **variables)


def fork_ranks(count, function, *arguments, **variables):
    """Calls `function` on each rank, with the variables and the store that torchrun provides."""
    store = loopback_store()
    torchrun = {
        "MASTER_ADDR": store.host,
        "MASTER_PORT": store.port,
        "WORLD_SIZE": count,
        "LOCAL_WORLD_SIZE": count,
        "GROUP_RANK": 0,
        "TORCHELASTIC_RUN_ID": "test",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    common = suite_variables() | torchrun | variables
    environments = [environment_with(RANK=rank, LOCAL_RANK=rank, **common) for rank in range(count)]
    return _run_together(function, arguments, environments)


def run_script(path, *arguments):
    """Does what `python path arguments...` does. `fork` and `fork_ranks` can call this."""
    sys.argv = [str(path), *map(str, arguments)]
    sys.path.insert(0, str(Path(path).parent))
    runpy.run_path(str(path), run_name="__main__")


def _run_code(code):
    exec(code, {"__name__": "__main__"})


@functools.cache
def fork_server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["preloaded"])
    environment = environment_with(PYTHONPATH=Path(__file__).parent, OMP_NUM_THREADS=1)
    with mock.patch.dict(os.environ, environment, clear=True):
        forkserver.ensure_running()
    return context


def _run_together(function, arguments, environments):
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in environments]
        processes = [
            fork_server().Process(target=_be_child, args=(function, arguments, environment, folder))
            for environment, folder in zip(environments, folders, strict=True)
        ]
        for process in processes:
            process.start()
        _wait_for_all_or_a_failure(processes)
        results = [_read_results(folder) for folder in folders]
    statuses = [process.exitcode for process in processes]
    assert not any(statuses), "\n".join([f"exit statuses {statuses}", *(r.stderr for r in results)])
    return results


def _wait_for_all_or_a_failure(processes):
    running = {process.sentinel: process for process in processes}
    try:
        while running and (ended := connection.wait(running, TIMEOUT_SECONDS)):
            if any(running.pop(sentinel).exitcode for sentinel in ended):
                break
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
            process.join()


def _be_child(function, arguments, environment, folder):
    os.environ.clear()
    os.environ.update(environment)
    for name, stream in (("stdout", sys.stdout), ("stderr", sys.stderr)):
        with (folder / name).open("w") as file:
            os.dup2(file.fileno(), stream.fileno())
    value = function(*arguments)
    # multiprocessing would skip the exit handlers, one of which finishes the device's work.
    atexit._run_exitfuncs()
    (folder / "value").write_bytes(pickle.dumps(value))


def _read_results(folder):
    """A process that ends early leaves some of its files unwritten."""
    contents = {path.name: path.read_bytes() for path in folder.iterdir()}
    value = pickle.loads(contents["value"]) if "value" in contents else None
    stdout, stderr = (contents.get(name, b"").decode() for name in ("stdout", "stderr"))
    return Finished(value, stdout, stderr)
