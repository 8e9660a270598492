"""Patches the functions that take a path, so that they go through the current overlay."""

import errno
import functools
import glob
import importlib
import importlib.util
import os
import pathlib
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from torch_tpu._patching import rebind, replacing
from torch_tpu._plan._files._guard import WRITING_FLAGS
from torch_tpu._plan._files._overlay import Overlay, path_of_descriptor

Function = Callable[..., Any]
# Takes the overlay, a path and the call's later arguments, and returns the path to use.
Locator = Callable[..., Any]


def _read(overlay: Overlay, path: Any, *_: Any, follow_symlinks: bool = True, **__: Any) -> Any:
    return overlay.to_read(path, follow_symlinks)


def _read_link(overlay: Overlay, path: Any, *_: Any, **__: Any) -> Any:
    return overlay.to_read(path, follow=False)


def _change(overlay: Overlay, path: Any, *_: Any, follow_symlinks: bool = True, **__: Any) -> Any:
    return overlay.to_write(path, follow_symlinks)


def _create(overlay: Overlay, path: Any, *_: Any, **__: Any) -> Any:
    return overlay.to_write(path, follow=False)


def _overwrite(overlay: Overlay, path: Any, *_: Any, **__: Any) -> Any:
    return overlay.to_write(path, keep=False)


def _unlink(overlay: Overlay, path: Any, **_: Any) -> Any:
    return overlay.to_write(path, follow=False, keep=False)


def _remove_folder(overlay: Overlay, path: Any, **_: Any) -> Any:
    return overlay.to_remove(path)


def _by_mode(overlay: Overlay, path: Any, mode: str = "r", *_: Any, **__: Any) -> Any:
    if set(mode).isdisjoint("wax+"):
        return overlay.to_read(path)
    return overlay.to_write(path, keep="w" not in mode)


def _by_flags(overlay: Overlay, path: Any, flags: int, *_: Any, **__: Any) -> Any:
    if not flags & WRITING_FLAGS:
        return overlay.to_read(path)
    return overlay.to_write(path, keep=not flags & os.O_TRUNC or bool(flags & os.O_EXCL))


def _by_sharing(overlay: Overlay, path: Any, shared: bool = False, *_: Any, **__: Any) -> Any:
    return overlay.to_write(path) if shared else overlay.to_read(path)


def _absolute(path: Any, folder: int | None) -> Any:
    return path if folder is None else path_of_descriptor(folder) / os.fsdecode(path)


def _redirected(function: Function, locate: Locator, keyword: str, position: int = 0) -> Function:
    """Wraps a function whose path argument is named `keyword`, or is passed at `position`."""

    @functools.wraps(function)
    def redirected(*arguments: Any, **options: Any) -> Any:
        before, path, after = arguments[:position], None, arguments[position + 1 :]
        if is_positional := len(arguments) > position:
            path = arguments[position]
        others = dict(options)
        path = others.pop(keyword, path)
        with Overlay.suspended() as overlay:
            if overlay and isinstance(path, str | bytes | os.PathLike) and os.fspath(path):
                place = locate(overlay, _absolute(path, others.get("dir_fd")), *after, **others)
                if is_positional:
                    arguments = (*before, place, *after)
                else:
                    options[keyword] = place
        return function(*arguments, **options)

    return redirected


class _Entry:
    """An `os.DirEntry` in the scratch folder that shows the path which the job expects."""

    def __init__(self, entry: os.DirEntry[Any], path: str) -> None:
        self._entry, self.path = entry, path

    def __fspath__(self) -> str:
        return self.path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)


def _as_seen_from(folder: Any, entry: os.DirEntry[Any]) -> Any:
    if not isinstance(folder, str | os.PathLike):
        return entry
    path = os.path.join(folder, entry.name)  # noqa: PTH118
    return entry if path == entry.path else _Entry(entry, path)


class _Listing:
    """Imitates the result of `os.scandir`, which is an iterator and a context manager."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Listing":
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> "_Listing":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter([])


def _listing(function: Function, present: Function) -> Function:
    @functools.wraps(function)
    def listing(path: Any = None) -> Any:
        with Overlay.suspended() as overlay:
            if not (overlay and overlay.changed):
                return function(path)
            path = "." if path is None else path
            entries = overlay.entries_of(
                path_of_descriptor(path) if isinstance(path, int) else path
            )
            return present([_as_seen_from(path, entry) for entry in entries])

    return listing


def _names(entries: list[os.DirEntry[Any]]) -> list[Any]:
    return [entry.name for entry in entries]


def _between_paths(function: Function, act: Function) -> Function:
    @functools.wraps(function)
    def between(src: Any, dst: Any, **options: Any) -> None:
        with Overlay.suspended() as overlay:
            if not overlay:
                function(src, dst, **options)
                return
            source = _absolute(src, options.get("src_dir_fd"))
            os.lstat(overlay.to_read(source, follow=False))  # Raises if the source is missing.
            act(overlay, source, _absolute(dst, options.get("dst_dir_fd")))

    return between


def _rename(overlay: Overlay, source: Any, target: Any) -> None:
    places = overlay.to_move(source), overlay.to_move(target, keep=False)
    try:
        os.replace(*places)  # noqa: PTH105
    except OSError as error:
        # A real temporary file need not be on the scratch folder's disk.
        if error.errno != errno.EXDEV:
            raise
        shutil.move(*places)


def _link(overlay: Overlay, source: Any, target: Any) -> None:
    # Copy the file, because a write through a hard link would change the real file.
    shutil.copy2(overlay.to_read(source), overlay.to_write(target, follow=False))


def _installed(name: str) -> Any:
    """Imports a package if it is installed. The job's own import would be too late to patch."""
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


# The replacements must outlive a plan, because Dynamo remembers builtins by their addresses.
@functools.cache
def _functions() -> dict[Function, Function]:
    """Maps each original function to its replacement."""
    by_locator: dict[Locator, list[Function]] = {
        _read: [os.stat, os.access, os.chdir, os.statvfs, os.listxattr, os.getxattr],
        _read_link: [os.lstat, os.readlink],
        _change: [os.chmod, os.chown, os.utime, os.truncate, os.setxattr],
        _create: [os.mkdir],
        _unlink: [os.remove, os.unlink],
        _remove_folder: [os.rmdir],
        _by_flags: [os.open],
    }
    found = {
        function: _redirected(function, locate, "path")
        for locate, functions in by_locator.items()
        for function in functions
    }
    found[open] = _redirected(open, _by_mode, "file")
    found[os.symlink] = _redirected(os.symlink, _create, "dst", 1)
    found[os.scandir] = _listing(os.scandir, _Listing)
    found[os.listdir] = _listing(os.listdir, _names)
    found[os.rename] = _between_paths(os.rename, _rename)
    found[os.replace] = _between_paths(os.replace, _rename)
    found[os.link] = _between_paths(os.link, _link)
    if safetensors := _installed("safetensors"):
        save = safetensors.serialize_file
        found[save] = _redirected(save, _overwrite, "filename", 1)
    if pyarrow := _installed("pyarrow"):
        found[pyarrow.memory_map] = _redirected(pyarrow.memory_map, _by_mode, "path")
    return found


def _methods() -> Iterator[tuple[type, str, Locator, str, int]]:
    """Yields the methods that open files in native code.

    Each item is a class, a method's name, and the last three arguments of `_redirected`.
    """
    yield torch._C.PyTorchFileWriter, "__init__", _overwrite, "file_name", 1
    yield torch._C.PyTorchFileReader, "__init__", _read, "name", 1
    yield torch._C.ScriptModule, "save", _overwrite, "filename", 1
    yield torch._C.ScriptFunction, "save", _overwrite, "filename", 1
    yield torch.UntypedStorage, "from_file", _by_sharing, "filename", 0
    if tokenizers := _installed("tokenizers"):
        yield tokenizers.Tokenizer, "save", _overwrite, "path", 1
        yield tokenizers.Tokenizer, "from_file", _read, "path", 0
    safetensors = _installed("safetensors")
    # The native `safe_open` class is immutable, so we can patch only our adapter's version of it.
    if safetensors and safetensors.safe_open.__module__.startswith("torch_tpu"):
        yield safetensors.safe_open, "__new__", _read, "filename", 1


def _pathlibs_copies(functions: dict[Function, Function]) -> Iterator[tuple[Any, str, Function]]:
    """In Python 3.10 and 3.13, pathlib keeps some functions of `os` as attributes of a class."""
    holders = [(pathlib, "_NormalAccessor"), (glob, "_StringGlobber")]
    for owner in filter(None, (getattr(module, name, None) for module, name in holders)):
        for name in vars(owner):
            if callable(function := getattr(owner, name)) and function in functions:
                yield owner, name, staticmethod(functions[function])


@contextmanager
def redirect_calls() -> Iterator[None]:
    functions = _functions()
    with ExitStack() as stack:
        for owner, name, locate, keyword, position in _methods():
            method = _redirected(getattr(owner, name), locate, keyword, position)
            stack.enter_context(replacing(owner, name, method))
        for owner, name, function in list(_pathlibs_copies(functions)):
            stack.enter_context(replacing(owner, name, function))
        stack.callback(rebind, [(new, old) for old, new in functions.items()])
        rebind(functions.items())
        yield
