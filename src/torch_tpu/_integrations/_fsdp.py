"""Lets FSDP2 gather a layer's shards without first writing them into the whole buffer."""

from types import ModuleType

import torch
from torch import Tensor


def _copy_in(shards: list[Tensor], whole: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    """FSDP's own version saves memory in place on CUDA. Here it would fill a buffer for nothing."""
    return torch.cat([shard.detach() for shard in shards]).to(whole.dtype), whole


def adapt(_collectives: ModuleType) -> None:
    # FSDP has taken the device's plain key.
    torch.library.impl("fsdp::all_gather_copy_in", "AutogradPrivateUse1", _copy_in)
