"""Refuses a change to a real file that has come by a way which is not redirected."""

import errno
import functools
import os
import sys
from pathlib import Path
from typing import Any

from torch_tpu._plan._files._overlay import Overlay, path_of_descriptor

# For each of Python's audit events, the positions of its paths and of their folders' descriptors.
CHANGES: dict[str, list[tuple[int, int | None]]] = {
    "open": [(0, None)],
    "os.link": [(0, 2), (1, 3)],
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.rmdir": [(0, 1)],
    "os.symlink": [(1, 2)],
    "os.truncate": [(0, None)],
}
TEMPORARIES = ("tempfile.mkstemp", "tempfile.mkdtemp")
WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def _check(overlay: Overlay, event: str, arguments: tuple[Any, ...]) -> None:
    for position, folder_position in CHANGES[event]:
        if isinstance(arguments[position], int):
            continue
        folder = -1 if folder_position is None else arguments[folder_position]
        path = (path_of_descriptor(folder) if folder >= 0 else Path()) / os.fsdecode(
            arguments[position]
        )
        follows_links = folder_position is None
        real = path.resolve() if follows_links else path.parent.resolve() / path.name
        # Opening a folder makes a file without a name, and a change within no folder fails anyway.
        is_harmless = (event == "open" and real.is_dir()) or not real.parent.is_dir()
        if not (is_harmless or overlay.may_write(real)):
            message = (
                "torch.tpu.plan must not change real files, and cannot redirect this call. "
                "Use `open` or the functions of `os`, or do it outside the plan"
            )
            raise PermissionError(errno.EACCES, message, str(real))


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if Overlay.current is None or not (event in CHANGES or event in TEMPORARIES):
        return
    if event == "open" and not arguments[2] & WRITING_FLAGS:
        return
    with Overlay.suspended() as overlay:
        if overlay and event in TEMPORARIES:
            overlay.note_temporary(arguments[0])
        elif overlay:
            _check(overlay, event, arguments)


@functools.cache
def install() -> None:
    """Python cannot remove an audit hook, so one serves every plan."""
    sys.addaudithook(_audit)
