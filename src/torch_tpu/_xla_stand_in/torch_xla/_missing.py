"""Errors for the parts of PyTorch/XLA that we lack. Each error names what to use instead."""

import importlib.abc
import sys
from collections.abc import Callable
from typing import Any, NoReturn

# The advice comes from the first key that occurs in the missing module's or attribute's full name.
REPLACEMENTS = {
    "spmd": "mark_sharding, torch.tpu.shard or torch.tpu.sharding",
    "fsdp": "torch.distributed.fsdp.fully_shard",
    "metrics": "torch.tpu.metrics() or torch.tpu.explain()",
    "profiler": "torch.profiler or torch.tpu.trace()",
    "debug": "torch.tpu.explain()",
    "syncfree": "torch.optim",
    "amp": 'torch.autocast("tpu") and torch.amp.GradScaler("tpu")',
    "checkpoint": "torch.utils.checkpoint, or torch.distributed.checkpoint for files",
    "serialization": "torch.save and torch.load",
    "custom_kernel": "torch_tpu.pallas.jax_op",
    "stablehlo": "torch.tpu.export_stablehlo",
    "compile": "torch.compile with its default backend",
    "dynamo": "torch.compile with its default backend",
    "cache": "the variable TORCH_TPU_CACHE_DIR",
    "memory": "torch.tpu.mem_get_info()",
    "rng_state": "torch.tpu.get_rng_state() and torch.tpu.set_rng_state()",
    "loader": "MpDeviceLoader, or a plain DataLoader",
    **dict.fromkeys(
        ("all_", "reduce", "collective", "send", "recv", "distributed"), "torch.distributed"
    ),
    "": 'plain PyTorch with the device "tpu"',
}


def _message(name: str) -> str:
    replacement = next(text for key, text in REPLACEMENTS.items() if key in name.lower())
    return f"torch_tpu has no {name}. Use {replacement}; see docs/migration.md"


def attributes_of(module: str) -> Callable[[str], NoReturn]:
    """Returns a `__getattr__` for the module, which raises an error with advice."""

    def missing(name: str) -> NoReturn:
        raise AttributeError(_message(f"{module}.{name}"))

    return missing


class _LastFinder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        if name.startswith("torch_xla."):
            raise ImportError(_message(name), name=name)


def explain_imports() -> None:
    sys.meta_path.append(_LastFinder())
