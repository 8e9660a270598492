"""Replaces a function in every module that has imported it by name."""

import sys
from collections.abc import Iterable
from types import ModuleType


def rebind(pairs: Iterable[tuple[object, object]]) -> None:
    """Each pair is an object, and what takes its place among the globals of all loaded modules."""
    replacements = {id(old): new for old, new in pairs}
    for name, module in sys.modules.copy().items():
        # Python's import system calls these two directly.
        if name in ("posix", "_io") or not issubclass(type(module), ModuleType):
            continue
        # `vars` would make a lazy module load.
        names = object.__getattribute__(module, "__dict__")
        for key, value in names.copy().items():
            if id(value) in replacements:
                names[key] = replacements[id(value)]
