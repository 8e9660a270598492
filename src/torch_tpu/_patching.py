"""Ways to patch another library, for the cases where it offers no hook."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType


@contextmanager
def replacing(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Replaces an attribute of a module or a class until the block ends."""
    # `getattr` would unwrap a static method, and would return an inherited attribute too.
    own_attributes = dict(vars(owner))
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if name in own_attributes:
            setattr(owner, name, own_attributes[name])
        else:
            delattr(owner, name)


def rebind(pairs: Iterable[tuple[object, object]]) -> None:
    """Replaces each pair's first object by its second, in the globals of every loaded module.

    This also reaches the modules that have run `from library import function` already.
    """
    replacements = {id(old): new for old, new in pairs}
    for name, module in sys.modules.copy().items():
        # Python's import system calls `posix` and `_io` directly, and must get the originals.
        if name in ("posix", "_io") or not issubclass(type(module), ModuleType):
            continue
        # `vars` would make a lazy module load.
        names = object.__getattribute__(module, "__dict__")
        for key, value in names.copy().items():
            if id(value) in replacements:
                names[key] = replacements[id(value)]
