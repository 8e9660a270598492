"""Loaders that move their batches to the device."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from .. import _missing

__getattr__ = _missing.attributes_of(__name__)


def _can_move(part: object) -> bool:
    """Returns true for a tensor, and for containers with `to`, such as a tokenizer's batch."""
    return hasattr(part, "to")


def _split(batch: Any, sharding: Any) -> None:
    """`sharding` is one spec for all tensors of its rank, or a dict with a spec for each key."""
    if isinstance(batch, Mapping):
        for key, part in batch.items():
            _split(part, sharding.get(key) if isinstance(sharding, Mapping) else sharding)
    elif isinstance(batch, tuple | list):
        for part in batch:
            _split(part, sharding)
    elif isinstance(batch, Tensor):
        if isinstance(sharding, Mapping):
            raise ValueError("`input_sharding` is a dict, so each batch must be a dict too")
        if sharding and sharding.can_apply(batch):
            sharding.apply(batch)


class MpDeviceLoader:
    """Ignores the options other than `input_sharding`, which only tune prefetching."""

    def __init__(self, loader: Any, device: Any, **options: Any) -> None:
        self._loader, self._device = loader, device
        self._sharding = options.get("input_sharding")

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loader:
            moved = tree_map_only(_can_move, lambda part: part.to(self._device), batch)
            _split(moved, self._sharding)
            yield moved

    def __len__(self) -> int:
        return len(self._loader)
