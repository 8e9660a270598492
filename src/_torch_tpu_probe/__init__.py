"""Looks for TPU chips on the PCI bus, without loading the backend or libtpu.

PyTorch calls `autoload` during every `import torch`. This is a package of its own because
importing `torch_tpu` makes "tpu" the process's accelerator, ahead of CUDA.
"""

import importlib
import os
import warnings
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")
VFIO_GROUPS = Path("/dev/vfio")
GOOGLE = "0x1ae0"
# The kind of chip for each PCI device id. A v2 chip has the same id as a v3.
KINDS = {
    "0x0027": "v3",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "tpu7x",
}


def _kind_of(function: Path) -> str | None:
    try:
        if (function / "vendor").read_text().strip() != GOOGLE:
            return None
        return KINDS.get((function / "device").read_text().strip())
    except OSError:
        return None


def _is_usable(function: Path) -> bool:
    """A container sees every chip of its host on the bus, but has device files only for its own."""
    if (function / "driver").resolve().name != "vfio-pci":
        return True
    return (VFIO_GROUPS / (function / "iommu_group").resolve().name).exists()


def _kinds() -> list[str]:
    chips = {function: _kind_of(function) for function in PCI_DEVICES.glob("*")}
    return [kind for function, kind in chips.items() if kind and _is_usable(function)]


def count_tpu_devices() -> int:
    """Returns how many devices libtpu should offer on this machine."""
    # A v3 chip shows its two cores as two devices.
    return sum(2 if kind == "v3" else 1 for kind in _kinds())


def tpu_kind() -> str:
    """Returns the kind of this machine's chips, or "" if it has none."""
    return next(iter(_kinds()), "")


def autoload() -> None:
    """Loads the backend if this is a TPU machine, or if the user has chosen a plugin."""
    if os.environ.get("TORCH_TPU_PLUGIN", "").strip() or count_tpu_devices() > 0:
        try:
            importlib.import_module("torch_tpu")
        except ImportError as error:
            # PyTorch would bury this message under its own, and `import torch` would fail.
            warnings.warn(str(error), stacklevel=1)
