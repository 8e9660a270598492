"""Sends writes to the scratch folder for binary files that were open before the plan began.

Text files are left alone, because they are usually logs or the standard streams.
"""

import fcntl
import gc
import io
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from torch_tpu._plan._files._overlay import Overlay, path_of_descriptor

STANDARD_STREAMS = {0, 1, 2}


def _writable_files(everything: list[Any], kind: Any) -> dict[int, Any]:
    files = {}
    for file in everything:
        if issubclass(type(file), kind):
            # The file may be closed, detached, or in memory without a descriptor.
            with suppress(ValueError, OSError, AttributeError):
                if file.writable():
                    files[file.fileno()] = file
    return files


def _has_a_name(descriptor: int) -> bool:
    status = os.fstat(descriptor)
    return stat.S_ISREG(status.st_mode) and status.st_nlink > 0


@contextmanager
def _diverted(file: Any, overlay: Overlay) -> Iterator[None]:
    file.flush()
    descriptor, position = file.fileno(), file.tell()
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
    copy = os.open(overlay.to_write(path_of_descriptor(descriptor)), flags)
    real = os.dup(descriptor)
    os.lseek(copy, position, os.SEEK_SET)
    os.dup2(copy, descriptor, inheritable=False)
    os.close(copy)
    try:
        yield
    finally:
        if not file.closed:
            file.flush()
            os.dup2(real, descriptor, inheritable=False)
            file.seek(position)
        os.close(real)


@contextmanager
def divert_open_files(overlay: Overlay) -> Iterator[None]:
    files = [found for found in gc.get_objects() if issubclass(type(found), io.IOBase)]
    # Where a buffered file and a raw file share a descriptor, keep the buffered one to flush it.
    binary = _writable_files(files, io.FileIO)
    binary |= _writable_files(files, io.BufferedWriter | io.BufferedRandom)
    text = _writable_files(files, io.TextIOWrapper)
    with ExitStack() as stack:
        for descriptor in filter(_has_a_name, binary.keys() - text.keys() - STANDARD_STREAMS):
            if not overlay.may_write(path_of_descriptor(descriptor)):
                stack.enter_context(_diverted(binary[descriptor], overlay))
        yield
