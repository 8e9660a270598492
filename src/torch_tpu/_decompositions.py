"""The ops that reach the device through PyTorch's own decompositions.

Each runs in Python once per combination of shapes and arguments, and is replayed from C++ after
that. We list them by hand, because many decompositions only lead back to their own op.
"""

import torch
import torch._refs.linalg  # Registers more of the decompositions.
from torch._decomp import decomposition_table

from torch_tpu import _C

DECOMPOSED = [
    "_addmm_activation",
    "_weight_norm_interface",
    "addr",
    "channel_shuffle",
    "col2im",
    "im2col",
    "linalg_cross",
    "narrow_copy",
    "pixel_shuffle",
    "pixel_unshuffle",
    "renorm",
]


def register() -> None:
    for name in DECOMPOSED:
        op, _, overload = name.partition(".")
        function = decomposition_table[getattr(getattr(torch.ops.aten, op), overload or "default")]
        _C.register_decomposition(name, function)
