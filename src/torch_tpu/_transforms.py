"""What our custom ops need in order to work under `torch.func`.

The derivative of a `torch.library.custom_op` serves only the ordinary backward pass: `grad` raises,
and `jvp` gives zeros. An `autograd.Function` serves all transforms, but Dynamo cannot trace one
that has a `jvp`. So an op is wrapped in its function only while a transform is at work.
"""

from typing import Any

import torch
from torch.autograd import forward_ad


def is_transforming() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


@torch._disable_dynamo  # type: ignore[attr-defined]
def apply_eagerly(function: Any, *arguments: Any) -> Any:
    """Dynamo would otherwise inline the function's `forward`, and so lose its `jvp`."""
    return function.apply(*arguments)
