"""A view of the file system whose changes are kept in a scratch folder."""

import errno
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from torch_tpu._plan._files._shared import is_shared, shared_folders

MOST_LINKS = 40  # As in Linux.


def path_of_descriptor(descriptor: int) -> Path:
    return Path(f"/proc/self/fd/{descriptor}").readlink()


class Overlay:
    """Each method takes a path as the job gave it, and says where to go instead."""

    current: ClassVar["Overlay | None"] = None
    _thread = threading.local()

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        # These paths, and all below them, are in the scratch folder, or else count as deleted.
        self.changed: set[Path] = set()
        # These, and all below them, take real writes. What `tempfile` makes joins them, since
        # sockets and other programs need it to be real.
        self.unprotected = {scratch, *shared_folders()}

    @classmethod
    @contextmanager
    def suspended(cls) -> Iterator["Overlay | None"]:
        """Gives this thread the real file system, and yields the overlay that it had."""
        was_suspended = getattr(cls._thread, "is_suspended", False)
        cls._thread.is_suspended = True
        try:
            yield None if was_suspended else cls.current
        finally:
            cls._thread.is_suspended = was_suspended

    def changed_paths(self) -> list[str]:
        return sorted(str(path) for path in self.changed if self.changed.isdisjoint(path.parents))

    def may_write(self, real: Path) -> bool:
        """Whether a resolved path is none of the user's files."""
        return not self.unprotected.isdisjoint((real, *real.parents)) or is_shared(real)

    def note_temporary(self, path: Any) -> None:
        if not self._is_changed(resolved := self._resolve(path, follow=False)):
            self.unprotected.add(resolved)

    def to_read(self, path: Any, follow: bool = True) -> Any:
        if not self.changed:
            return path
        resolved = self._resolve(path, follow)
        place = self._place_of(resolved)
        # An open file and a folder's entries then keep the name that the job gave.
        return path if place == Path(os.fsdecode(path)).absolute() else str(place)

    def to_write(self, path: Any, follow: bool = True, keep: bool = True) -> str:
        """Without `keep`, the caller has no use for what the file holds."""
        resolved = self._resolve(path, follow)
        if self.may_write(resolved):
            self._make_real(resolved.parent)
            return str(resolved)
        if self._is_changed(resolved) or not resolved.parent.is_dir():
            return str(self._place_of(resolved))
        self._copy(resolved, keep)
        return str(self._shadow_of(resolved))

    def to_remove(self, path: Any) -> str:
        resolved = self._resolve(path, follow=False)
        place = self.to_write(path, follow=False, keep=False)
        if self._is_real_folder(resolved):
            if self.entries_of(resolved):
                raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
            self.changed.add(resolved)
        return place

    def to_move(self, path: Any, keep: bool = True) -> str:
        """As `to_write`, but a folder brings along all that it holds."""
        resolved = self._resolve(path, follow=False)
        place = self.to_write(path, follow=False, keep=keep)
        if self._is_real_folder(resolved):
            for entry in self.entries_of(resolved):
                self.to_move(resolved / entry.name)
            self.changed.add(resolved)
        return place

    def entries_of(self, path: Any) -> list[os.DirEntry[Any]]:
        folder = self._resolve(path, follow=True)
        with os.scandir(self.to_read(path)) as listing:
            entries = list(listing)
        if self._is_changed(folder) or not self._shadow_of(folder).is_dir():
            return entries
        with os.scandir(self._shadow_of(folder)) as listing:
            new = [entry for entry in listing if folder / entry.name in self.changed]
        return [old for old in entries if folder / os.fsdecode(old.name) not in self.changed] + new

    def _is_changed(self, path: Path) -> bool:
        return not self.changed.isdisjoint((path, *path.parents)) and not self.may_write(path)

    def _make_real(self, folder: Path) -> None:
        """A cache can be in a folder that the job has only just made."""
        if self._is_changed(folder) and self._shadow_of(folder).is_dir():
            folder.mkdir(parents=True, exist_ok=True)

    def _is_real_folder(self, path: Path) -> bool:
        is_users = not (self._is_changed(path) or self.may_write(path))
        return is_users and path.is_dir() and not path.is_symlink()

    def _shadow_of(self, path: Path) -> Path:
        return self.scratch / path.relative_to("/")

    def _place_of(self, path: Path) -> Path:
        return self._shadow_of(path) if self._is_changed(path) else path

    def _copy(self, path: Path, keep: bool) -> None:
        shadow = self._shadow_of(path)
        shadow.parent.mkdir(parents=True, exist_ok=True)
        if self._is_real_folder(path):
            shadow.mkdir(exist_ok=True)  # Its entries stay real until they change.
            return
        if os.path.lexists(path) and keep:
            shutil.copy2(path, shadow, follow_symlinks=False)
        elif os.path.lexists(path):
            shadow.touch()
        self.changed.add(path)

    def _resolve(self, path: Any, follow: bool) -> Path:
        """Makes it absolute, and follows the links of this view. `follow` is for its last part."""
        given = Path(os.fsdecode(path)).absolute()
        if given.is_relative_to(self.scratch):
            given = "/" / given.relative_to(self.scratch)
        resolved, parts, links = Path("/"), list(given.parts), 0
        while parts:
            part = parts.pop(0)
            resolved = resolved.parent if part == ".." else resolved / part
            # The links of /proc lead to open files, such as the one behind /dev/stdout.
            is_followed = (parts or follow) and resolved.parts[1:2] != ("proc",)
            if is_followed and os.path.islink(place := self._place_of(resolved)):  # noqa: PTH114
                if (links := links + 1) > MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
                resolved, parts = resolved.parent, [*place.readlink().parts, *parts]
        return resolved
