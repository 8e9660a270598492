"""torchao's int4 weights default to a format that needs a GPU library, and it asks for a GPU."""

import dataclasses
from typing import Any
from unittest import mock

import torch


def adapt(api: Any) -> None:
    quantize = api._int4_weight_only_quantize_tensor

    def quantize_into_tiles(weight: torch.Tensor, config: Any) -> Any:
        if weight.device.type != "tpu":
            return quantize(weight, config)
        tiles = api.Int4PackingFormat.TILE_PACKED_TO_4D
        with mock.patch("torch.cuda.get_device_capability", return_value=(8, 0)):
            return quantize(weight, dataclasses.replace(config, int4_packing_format=tiles))

    api._int4_weight_only_quantize_tensor = quantize_into_tiles
