"""An audit hook that refuses any change to a real file which `_redirect` has failed to catch."""

import errno
import functools
import os
import sys
from pathlib import Path
from typing import Any

from torch_tpu._plan._files._overlay import Overlay, path_of_descriptor

# The audit events that change files. Each pair holds the position of a path among the event's
# arguments, and the position of that path's `dir_fd` if there is one.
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
        # Opening a folder for writing creates a nameless file (O_TMPFILE). A change within a
        # folder that does not exist fails by itself.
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
    """Adds the hook once for all plans, because Python cannot remove an audit hook."""
    sys.addaudithook(_audit)
