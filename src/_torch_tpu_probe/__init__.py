"""Looks for TPU chips without loading anything.

PyTorch calls `autoload` during every `import torch`. This is a package of its own because
importing `torch_tpu` makes "tpu" the process's accelerator, ahead of CUDA.
"""

import importlib
import os
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")
GOOGLE = "0x1ae0"
# By PCI id. A v2 or v3 chip shows its two cores as two devices.
DEVICES_PER_FUNCTION = {
    "0x0027": 2,
    "0x005e": 1,
    "0x0062": 1,
    "0x0063": 1,
    "0x006f": 1,
    "0x0076": 1,
}


def _devices_in(function: Path) -> int:
    try:
        if (function / "vendor").read_text().strip() != GOOGLE:
            return 0
        return DEVICES_PER_FUNCTION.get((function / "device").read_text().strip(), 0)
    except OSError:
        return 0


def count_tpu_devices() -> int:
    """Returns how many devices libtpu should offer on this machine."""
    return sum(map(_devices_in, PCI_DEVICES.glob("*")))


def autoload() -> None:
    """Loads the backend if this is a TPU machine, or if the user has chosen a plugin."""
    if os.environ.get("TORCH_TPU_PLUGIN", "").strip() or count_tpu_devices() > 0:
        importlib.import_module("torch_tpu")
