"""save_pretrained writes shard by shard, so a late error would ruin the old checkpoint."""

import functools
from types import ModuleType
from typing import Any

from torch_tpu._saving import require_intact


def adapt(modeling: ModuleType) -> None:
    save = modeling.PreTrainedModel.save_pretrained

    @functools.wraps(save)
    def save_if_intact(self: Any, *arguments: Any, **options: Any) -> Any:
        tensors = [*self.parameters(), *self.buffers()]
        shards = [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]
        require_intact([shard.detach() for shard in shards if shard.device.type == "tpu"])
        return save(self, *arguments, **options)

    modeling.PreTrainedModel.save_pretrained = save_if_intact
