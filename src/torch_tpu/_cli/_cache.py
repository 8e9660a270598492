"""Shows or clears the compiled programs on disk."""

import os
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from torch_tpu import _C, _text


def _entries(folder: str) -> dict[Path, int]:
    """Returns the size of each cached program. Other files in the folder are not ours."""
    sizes = {}
    for path in Path(folder, "executables").glob("*.xla"):
        with suppress(FileNotFoundError):  # Another process has just evicted the program.
            sizes[path] = path.stat().st_size
    return sizes


def describe() -> str:
    folder = os.fsdecode(_C.paths()["cache"])
    if not folder:
        return "off"
    sizes = _entries(folder)
    return f"{_text.printable(folder)}: {len(sizes)} programs, {_text.size(sum(sizes.values()))}"


def cache(options: Namespace) -> int:
    """Shows or clears the cache of compiled programs."""
    try:
        folder = os.fsdecode(_C.paths()["cache"])
        if options.clear and folder:
            for path in [*_entries(folder), *Path(folder, "shapes").glob("*.xla")]:
                path.unlink(missing_ok=True)
        print(describe())
    except (OSError, RuntimeError, ValueError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0
