"""Loaders that move their batches to the device."""

from collections.abc import Iterator
from typing import Any

from torch.utils._pytree import tree_map_only

from .. import _missing

__getattr__ = _missing.attributes_of(__name__)


def _can_move(part: object) -> bool:
    """Returns true for a tensor, and for containers with `to`, such as a tokenizer's batch."""
    return hasattr(part, "to")


class MpDeviceLoader:
    """Refuses `input_sharding`, and ignores the other options, which only tune prefetching."""

    def __init__(self, loader: Any, device: Any, **options: Any) -> None:
        if options.get("input_sharding"):
            raise NotImplementedError("for `input_sharding`, use a DistributedSampler")
        self._loader, self._device = loader, device

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loader:
            yield tree_map_only(_can_move, lambda part: part.to(self._device), batch)

    def __len__(self) -> int:
        return len(self._loader)
