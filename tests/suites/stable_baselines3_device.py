"""A pytest plugin that makes `device="auto"` mean the device under test.

Stable-Baselines3's tests have no variable for the device, and nearly all leave it at that default.
"""

import os
import sys

from stable_baselines3.common.utils import get_device


def get_tested_device(device="auto"):
    return get_device(os.environ["TESTED_DEVICE"] if device == "auto" else device)


for name, module in list(sys.modules.items()):
    if name.startswith("stable_baselines3.") and hasattr(module, "get_device"):
        module.get_device = get_tested_device
