"""A device's utilization, and traces for the XProf profiler."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.types import Device

from torch_tpu import _C
from torch_tpu._tpu._devices import index_of, init, synchronize


def utilization(device: Device = None) -> int:
    """Returns the percentage of the last second in which the device had a program to run."""
    return round(100 * _C.utilization(index_of(device)))


@contextmanager
def trace(directory: str | os.PathLike[str]) -> Iterator[None]:
    """A context manager that profiles the device during a block, and saves the trace.

    View the trace with ``xprof --logdir DIRECTORY``.
    """
    init()
    profiler = _C.Profiler(_C.paths()["plugin"])
    run = Path(directory, "plugins", "profile", time.strftime("%Y_%m_%d_%H_%M_%S"))
    run.mkdir(parents=True, exist_ok=True)
    try:
        yield
        synchronize()
    finally:
        # The file's name has the process id, because the ranks on one host share the folder.
        (run / f"{socket.gethostname()}-{os.getpid()}.xplane.pb").write_bytes(profiler.stop())
