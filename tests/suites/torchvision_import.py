"""Importing this module lets torchvision be imported, for libraries that use none of its ops.

PyPI's torchvision cannot load its compiled ops beside a CPU build of torch, and its import then
fails on two ops that it assumes to exist. Declaring those two ops lets the import finish.
"""

from importlib.util import find_spec
from pathlib import Path

import torch

try:
    torch.ops.load_library(Path(find_spec("torchvision").origin).with_name("_C.so"))
except OSError:
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
