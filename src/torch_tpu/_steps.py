"""Tells the device where each optimizer's step begins and ends.

The tape is cut at the end, so every step is the same program whatever the loop does next. And if
the gradients turn out to have failed, the device leaves out the whole step.
"""

import weakref

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torch_tpu import _C

_have_stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def _begin(optimizer: Optimizer, *_: object) -> None:
    # A compiled step is a program of its own already.
    if torch.compiler.is_compiling():
        return
    groups = optimizer.param_groups
    if _C.is_capturing() and not all(group.get("capturable", True) for group in groups):
        raise RuntimeError(
            f"{type(optimizer).__name__} counts its steps on the host, which a replay would not "
            "do. To capture it in a graph, make it with capturable=True"
        )
    _C.begin_step(optimizer not in _have_stepped)


def _end(optimizer: Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling():
        _C.end_step()
        _have_stepped.add(optimizer)


def register() -> None:
    register_optimizer_step_pre_hook(_begin)
    register_optimizer_step_post_hook(_end)
