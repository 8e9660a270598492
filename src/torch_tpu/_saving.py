"""Keeps a failed computation from destroying the previous checkpoint.

The device reports an error only when a tensor is read. By then torch.save has opened, and thereby
emptied, its file. So we wrap torch.save, and raise such errors first.
"""

import functools
import os
import pickle
from typing import Any

import torch

from torch_tpu import _C


class _NullFile:
    def write(self, _: bytes) -> None:
        pass


def _storages_in(saved: object, pickle_module: Any, protocol: int) -> list[torch.UntypedStorage]:
    """Returns the storages that torch.save would write, without reading their data.

    Pickling is the only way to find the tensors within an arbitrary object.
    """
    storages = []

    class Finder(pickle_module.Pickler):  # type: ignore[misc]
        def persistent_id(self, part: object) -> str | None:
            if isinstance(part, torch.TypedStorage):
                part = part._untyped_storage
            if not isinstance(part, torch.UntypedStorage):
                return None
            storages.append(part)
            return "storage"

    Finder(_NullFile(), protocol=protocol).dump(saved)
    return storages


def require_intact(
    saved: object, pickle_module: Any = pickle, protocol: int = pickle.DEFAULT_PROTOCOL
) -> None:
    """Raises the error, if any, that reading the "tpu" tensors within `saved` would raise."""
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
            # A caller who passes an open file has emptied it already. Writing the tensors' last
            # good values is better than leaving the file empty.
            if not isinstance(f, str | os.PathLike):
                write(*arguments, **options)
            raise
        write(*arguments, **options)

    torch.save = torch.serialization.save = save_if_intact
