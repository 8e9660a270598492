"""Runs scripts that were written for PyTorch/XLA."""

import os
import sys
from pathlib import Path

__all__ = ["install"]


def install() -> None:
    """Makes ``import torch_xla`` load a small substitute that runs on the "tpu" device.

    Call this before anything imports ``torch_xla``. It raises ``RuntimeError`` otherwise.
    """
    # We use the search path because the processes that the script spawns inherit it.
    folder = str(Path(__file__).with_name("_xla_stand_in"))
    if folder in sys.path:
        return
    if "torch_xla" in sys.modules:
        raise RuntimeError("call torch_tpu.xla_compat.install() before importing torch_xla")
    sys.path.insert(0, folder)
    # transformers and Accelerate would otherwise take the substitute for the real PyTorch/XLA.
    os.environ["USE_TORCH_XLA"] = "0"
