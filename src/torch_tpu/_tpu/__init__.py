"""The module ``torch.tpu``, which mirrors ``torch.cuda``."""

import importlib
from typing import Any

import torch

from torch_tpu import _C
from torch_tpu._plan import plan
from torch_tpu._tpu._devices import (
    current_device,
    device,
    device_count,
    device_of,
    get_device_name,
    get_device_properties,
    init,
    is_available,
    is_initialized,
    set_device,
    synchronize,
)
from torch_tpu._tpu._explain import explain
from torch_tpu._tpu._export import export_stablehlo
from torch_tpu._tpu._graphs import (
    TPUGraph,
    graph,
    graph_pool_handle,
    is_current_stream_capturing,
    make_graphed_callables,
)
from torch_tpu._tpu._memory import (
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    memory_summary,
    reset_peak_memory_stats,
)
from torch_tpu._tpu._mesh import set_mesh, shard, sharding
from torch_tpu._tpu._precision import Precision, precision
from torch_tpu._tpu._profile import trace, utilization
from torch_tpu._tpu._random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from torch_tpu._tpu._shard_module import shard_module
from torch_tpu._tpu._stablehlo_op import stablehlo_op
from torch_tpu._tpu._streams import (
    Event,
    Stream,
    current_stream,
    default_stream,
    set_stream,
    stream,
)
from torch_tpu._tpu._warm_up import is_compilation_allowed, set_compilation_allowed, warm_up

__all__ = [
    "Event",
    "Precision",
    "Stream",
    "TPUGraph",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "device_of",
    "empty_cache",
    "explain",
    "export_stablehlo",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "get_rng_state_all",
    "graph",
    "graph_pool_handle",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_compilation_allowed",
    "is_current_stream_capturing",
    "is_initialized",
    "make_graphed_callables",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "memory_summary",
    "metrics",
    "plan",
    "precision",
    "reset_metrics",
    "reset_peak_memory_stats",
    "seed",
    "seed_all",
    "set_compilation_allowed",
    "set_device",
    "set_mesh",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "shard",
    "shard_module",
    "sharding",
    "stablehlo_op",
    "stream",
    "synchronize",
    "trace",
    "utilization",
    "warm_up",
]


def metrics() -> dict[str, Any]:
    """Returns counts of compilations, cache hits, executions, transfers and CPU fallbacks.

    The counts run from the start of the process, or from the last ``reset_metrics()``. To find
    the source lines behind them, use ``explain()``.
    """
    return _C.metrics()


def reset_metrics() -> None:
    """Sets every count in ``metrics()`` to zero."""
    _C.reset_metrics()


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Returns True: bfloat16 is a TPU's native dtype."""
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    """Returns the dtypes that ``torch.autocast("tpu")`` accepts."""
    return [torch.bfloat16, torch.float16]


# PyTorch looks for this name in every device module. It would also call a `_lazy_init`, even to
# choose a device. We have none, because a spawned rank chooses its device before it has joined its
# group, and starting the plugin then would claim every chip.
_is_in_bad_fork = _C.is_forked_child


def __getattr__(name: str) -> Any:
    # Activation checkpointing replays dropout only if `_initialized` is true.
    if name == "_initialized":
        return is_initialized()
    if name == "default_generators":
        return tuple(map(_C.default_generator, range(device_count())))
    # The submodule imports JAX, which is optional and slow to import.
    if name == "pallas":
        return importlib.import_module("torch.tpu.pallas")
    raise AttributeError(f"module 'torch.tpu' has no attribute {name!r}")
