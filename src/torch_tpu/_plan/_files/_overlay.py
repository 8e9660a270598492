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

MOST_LINKS = 40  # Linux follows at most this many symbolic links in one path.


def path_of_descriptor(descriptor: int) -> Path:
    return Path(f"/proc/self/fd/{descriptor}").readlink()


class Overlay:
    """Copy-on-write for files. Each `to_*` method maps the job's path to the path to really use."""

    current: ClassVar["Overlay | None"] = None
    _thread = threading.local()

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        # The paths that the job has changed. They and everything below them are looked up in the
        # scratch folder, and count as deleted if they are not there.
        self.changed: set[Path] = set()
        # Writes at or below these paths are not redirected. Whatever `tempfile` creates is added,
        # because sockets and other programs need those paths to be real.
        self.unprotected = {scratch, *shared_folders()}

    @classmethod
    @contextmanager
    def suspended(cls) -> Iterator["Overlay | None"]:
        """Turns redirection off on this thread. Yields the overlay, or None if none was active."""
        was_suspended = getattr(cls._thread, "is_suspended", False)
        cls._thread.is_suspended = True
        try:
            yield None if was_suspended else cls.current
        finally:
            cls._thread.is_suspended = was_suspended

    def changed_paths(self) -> list[str]:
        return sorted(str(path) for path in self.changed if self.changed.isdisjoint(path.parents))

    def may_write(self, real: Path) -> bool:
        """Returns whether a resolved path may really be written, as a cache or a temporary may."""
        return not self.unprotected.isdisjoint((real, *real.parents)) or is_shared(real)

    def note_temporary(self, path: Any) -> None:
        if not self._is_changed(resolved := self._resolve(path, follow=False)):
            self.unprotected.add(resolved)

    def to_read(self, path: Any, follow: bool = True) -> Any:
        if not self.changed:
            return path
        resolved = self._resolve(path, follow)
        place = self._place_of(resolved)
        # Return an unchanged path as it was given, so that `file.name` and listings keep its form.
        return path if place == Path(os.fsdecode(path)).absolute() else str(place)

    def to_write(self, path: Any, follow: bool = True, keep: bool = True) -> str:
        """Pass `keep=False` if the old contents are not needed, which saves copying them."""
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
        """Like `to_write`, but also copies everything within a folder, so it can be renamed."""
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
        """Really creates a folder that the job made in the overlay, so it can hold a cache."""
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
            shadow.mkdir(exist_ok=True)  # Each entry is copied only when it changes.
            return
        if os.path.lexists(path) and keep:
            shutil.copy2(path, shadow, follow_symlinks=False)
        elif os.path.lexists(path):
            shadow.touch()
        self.changed.add(path)

    def _resolve(self, path: Any, follow: bool) -> Path:
        """Returns the absolute path, with symbolic links followed as the job sees them.

        A link in the path's last component is followed only if `follow` is true.
        """
        given = Path(os.fsdecode(path)).absolute()
        if given.is_relative_to(self.scratch):
            given = "/" / given.relative_to(self.scratch)
        resolved, parts, links = Path("/"), list(given.parts), 0
        while parts:
            part = parts.pop(0)
            resolved = resolved.parent if part == ".." else resolved / part
            # Links in /proc lead to open files, such as the pipe of /dev/stdout, not to paths.
            is_followed = (parts or follow) and resolved.parts[1:2] != ("proc",)
            if is_followed and os.path.islink(place := self._place_of(resolved)):  # noqa: PTH114
                if (links := links + 1) > MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
                resolved, parts = resolved.parent, [*place.readlink().parts, *parts]
        return resolved
