"""Runs a plugin's compiler, which can compile for chips that this machine does not have.

libtpu can abort on a bad program, and by default it calls a cloud metadata server. So the compiler
runs in a child process without a network.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch_tpu import _C, _libraries
from torch_tpu._plan import _h100
from torch_tpu._plan._chips import H100

NO_NETWORK = ["unshare", "--net"] + ["--map-root-user"] * (os.geteuid() != 0)
OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v6e-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "LIBTPU_INIT_ARGS": "--enable_runtime_uptime_telemetry=false --tpu_hbm_report_enable=false "
    "--xla_tpu_enable_diagnostic_coordinator=false --remote_coredump_enabled=false",
    "XLA_FLAGS": "",
}
# Where the child writes optimized programs, relative to its own folder.
DUMPS = "dumps"


class CompilerDied(RuntimeError):
    pass


def can_isolate() -> bool:
    if not shutil.which(NO_NETWORK[0]):
        return False
    return subprocess.run([*NO_NETWORK, "true"], capture_output=True).returncode == 0


def _libtpu() -> str:
    if library := _libraries.libtpu():
        return library
    raise ImportError("planning needs libtpu: pip install 'torch-tpu-pjrt[tpu]'")


class Compiler:
    """A compiler in a child process, which runs until `close`.

    `timeout` is the limit in seconds for compiling one program, or 0 for no limit.
    """

    def __init__(self, topology: str, library: str = "", timeout: int = 0) -> None:
        if topology in H100.hosts.values():
            self._kind, library = "GPU", library or _h100.plugin()
            name, options = "", _h100.topology_options(topology)
            variables = _h100.variables(library, "" if topology == H100.topology else DUMPS)
        else:
            self._kind, library = "TPU", library or _libtpu()
            name, options, variables = topology, {}, OFFLINE
        if not can_isolate():
            raise RuntimeError(
                "planning keeps its compiler off the network with `unshare --net`, which is not "
                "allowed here. Enable user namespaces, or give the container --cap-add SYS_ADMIN"
            )
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "stderr")
        search_path = os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path)
        variables = variables | {"TPU_LOG_DIR": self._folder.name, "PYTHONPATH": search_path}
        code = f"import {__name__} as compiler; compiler.serve()"
        arguments = [library, name, json.dumps(options), str(timeout)]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*NO_NETWORK, sys.executable, "-c", code, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self._folder.name,
                env=os.environ | variables,
                text=True,
            )
        try:
            self.memory_bytes: int = self._answer()
        except BaseException:
            self.close()
            raise

    def compile(
        self, stablehlo: str, device_ids: Sequence[int] = (), optimization_level: int = 0
    ) -> dict[str, float]:
        """Returns the program's memory sizes, and any cost estimates under XLA's names."""
        assert self._process.stdin
        for dump in Path(self._folder.name, DUMPS).glob("*.*"):
            dump.unlink()
        with contextlib.suppress(BrokenPipeError):
            request = json.dumps([stablehlo, list(device_ids), optimization_level])
            print(request, file=self._process.stdin, flush=True)
        answer: dict[str, float] | str = self._answer()
        if isinstance(answer, str):
            raise RuntimeError(answer)
        return answer

    def optimized_hlo(self) -> str | None:
        """Returns what the last program has become. Only a compiler for several H100s tells."""
        dumps = Path(self._folder.name, DUMPS).glob("*after_optimizations.txt")
        return next((dump.read_text() for dump in dumps), None)

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._folder.cleanup()

    def _answer(self) -> Any:
        assert self._process.stdout
        if line := self._process.stdout.readline():
            return json.loads(line)
        status, log = self._process.wait(), self._log.read_text(errors="replace")
        raise CompilerDied(f"the {self._kind} compiler died with status {status}: {log[-2000:]}")


def serve() -> None:
    """Runs in the child process. Answers each request, a line of JSON, with a line of JSON."""
    library, name, options, timeout = sys.argv[1:]
    topology = _C.Topology(library, name, json.loads(options))
    print(topology.memory_bytes(), flush=True)
    for request in sys.stdin:
        signal.alarm(int(timeout))
        try:
            print(json.dumps(topology.compile(*json.loads(request))), flush=True)
        except RuntimeError as error:
            print(json.dumps(str(error)), flush=True)
        signal.alarm(0)
