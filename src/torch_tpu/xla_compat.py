"""Runs scripts that were written for PyTorch/XLA."""

import os
import sys
from pathlib import Path

__all__ = ["install"]


def install() -> None:
    """Makes `import torch_xla` give a small stand-in, which runs on the tpu device."""
    # Processes that the script spawns inherit the search path.
    folder = str(Path(__file__).with_name("_xla_stand_in"))
    if folder in sys.path:
        return
    if "torch_xla" in sys.modules:
        raise RuntimeError("call torch_tpu.xla_compat.install() before importing torch_xla")
    sys.path.insert(0, folder)
    # transformers and Accelerate would otherwise take it for the real one.
    os.environ["USE_TORCH_XLA"] = "0"
