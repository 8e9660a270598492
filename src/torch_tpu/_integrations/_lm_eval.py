"""lm-eval has a closed list of devices, and takes the CPU in the place of any other."""

import functools
from typing import Any

import torch


def adapt(huggingface: Any) -> None:
    model = huggingface.HFLM
    start, get_config = model.__init__, model._get_config

    @functools.wraps(start)
    def init(self: Any, *arguments: Any, **options: Any) -> None:
        self._named_device = str(options.get("device"))
        start(self, *arguments, **options)

    # This is the first call after lm-eval has chosen its device, and before it loads the model.
    @functools.wraps(get_config)
    def get_config_and_device(self: Any, *arguments: Any, **options: Any) -> Any:
        if self._named_device.startswith("tpu") and self._device.type != "tpu":
            self._device = torch.device(self._named_device)
        return get_config(self, *arguments, **options)

    model.__init__, model._get_config = init, get_config_and_device
