"""Given a "tpu" tensor, Triton would raise a misleading error about drivers or pointers."""

import functools
from types import ModuleType
from typing import Any

import torch


def adapt(jit: ModuleType) -> None:
    launch = jit.JITFunction.run

    @functools.wraps(launch)
    def run(self: Any, *arguments: Any, **options: Any) -> Any:
        tensors = filter(torch.is_tensor, (*arguments, *options.values()))
        if any(tensor.device.type == "tpu" for tensor in tensors):
            raise NotImplementedError(
                f"{self.fn.__name__} is a Triton kernel, which cannot run on the tpu device. "
                "docs/custom-ops.md shows how to write one that can"
            )
        return launch(self, *arguments, **options)

    jit.JITFunction.run = run
