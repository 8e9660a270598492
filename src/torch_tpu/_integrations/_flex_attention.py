"""Lets `flex_attention` run on "tpu". PyTorch refuses every device that is not on its list."""

from typing import Any

from torch import Tensor

from torch_tpu import _flex


def adapt(flex_attention: Any) -> None:
    validate_others = flex_attention._validate_device

    def validate_device(query: Tensor, key: Tensor, value: Tensor) -> None:
        if query.device.type != "tpu":
            validate_others(query, key, value)

    _flex.register()
    flex_attention._validate_device = validate_device
