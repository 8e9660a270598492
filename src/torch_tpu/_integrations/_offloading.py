"""transformers' offloaded cache asks `torch.cuda` for a device's stream, whatever the device."""

from typing import Any

import torch

from torch_tpu import _tpu


def adapt(_: Any) -> None:
    default_stream = torch.cuda.default_stream

    def stream_of(device: Any = None) -> Any:
        is_ours = isinstance(device, torch.device) and device.type == "tpu"
        return _tpu.current_stream(device) if is_ours else default_stream(device)

    torch.cuda.default_stream = stream_of
