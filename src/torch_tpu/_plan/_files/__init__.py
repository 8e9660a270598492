"""Keeps a plan's made-up values out of the user's files.

The job may write, rename and delete files, and it sees its own changes. Every change happens in a
scratch folder, so the real files are safe even if the process is killed.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torch_tpu._plan._files import _guard
from torch_tpu._plan._files._open_files import divert_open_files
from torch_tpu._plan._files._overlay import Overlay
from torch_tpu._plan._files._redirect import redirect_calls


@contextmanager
def spare_files() -> Iterator[Overlay]:
    if Overlay.current:
        yield Overlay.current
        return
    _guard.install()
    scratch, start = Path(tempfile.mkdtemp(prefix="torch_tpu_plan_")).resolve(), Path.cwd()
    overlay = Overlay(scratch)
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        stack.enter_context(divert_open_files(overlay))
        stack.enter_context(redirect_calls())
        Overlay.current = overlay
        try:
            yield overlay
        finally:
            Overlay.current = None
            if Path.cwd().is_relative_to(scratch):
                os.chdir(start)
