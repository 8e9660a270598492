"""Raises a tensor's pending error before a save opens its file, and so before it empties that."""

import functools
import os
import pickle
from typing import Any

import torch

from torch_tpu import _C


class _Nowhere:
    def write(self, _: bytes) -> None:
        pass


def _storages_in(saved: object, pickle_module: Any, protocol: int) -> list[torch.UntypedStorage]:
    """Pickles the object as torch.save does, but reads no tensor."""
    storages = []

    class Finder(pickle_module.Pickler):  # type: ignore[misc]
        def persistent_id(self, part: object) -> str | None:
            if isinstance(part, torch.TypedStorage):
                part = part._untyped_storage
            if not isinstance(part, torch.UntypedStorage):
                return None
            storages.append(part)
            return "storage"

    Finder(_Nowhere(), protocol=protocol).dump(saved)
    return storages


def require_intact(
    saved: object, pickle_module: Any = pickle, protocol: int = pickle.DEFAULT_PROTOCOL
) -> None:
    """Raises what reading the device's tensors within `saved` would raise."""
    if _C.is_initialized() and not _C.is_planning():
        storages = _storages_in(saved, pickle_module, protocol)
        _C.require_intact([storage for storage in storages if storage.device.type == "tpu"])


def register() -> None:
    save = torch.save

    @functools.wraps(save)
    def save_if_intact(
        obj: object,
        f: Any,
        pickle_module: Any = pickle,
        pickle_protocol: int = torch.serialization.DEFAULT_PROTOCOL,
        *arguments: Any,
        **options: Any,
    ) -> None:
        write = functools.partial(save, obj, f, pickle_module, pickle_protocol)
        try:
            require_intact(obj, pickle_module, pickle_protocol)
        except (RuntimeError, IndexError):
            # Opening a file has emptied it already, so the last good values are better than none.
            if not isinstance(f, str | os.PathLike):
                write(*arguments, **options)
            raise
        write(*arguments, **options)

    torch.save = torch.serialization.save = save_if_intact
