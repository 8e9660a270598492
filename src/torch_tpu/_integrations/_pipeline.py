"""transformers' pipelines have their own list of accelerators, and would quietly take the CPU."""

import functools
from types import ModuleType
from typing import Any

import torch

from torch_tpu._integrations._default_device import yields_to_cuda


def adapt(base: ModuleType) -> None:
    start = base.Pipeline.__init__

    @functools.wraps(start)
    def init(self: Any, *arguments: Any, **options: Any) -> None:
        model, device = options.get("model") or next(iter(arguments), None), options.get("device")
        if device is None and not getattr(model, "hf_device_map", None):
            device = 0
            if str(getattr(model, "device", "")).startswith("tpu"):
                options["device"] = device = getattr(model, "device", None)
        if isinstance(device, int) and device >= 0 and not yields_to_cuda():
            options["device"] = torch.device("tpu", device)
        start(self, *arguments, **options)

    base.Pipeline.__init__ = init
