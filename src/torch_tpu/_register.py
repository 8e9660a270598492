"""Plugs the device into PyTorch."""

import atexit
import importlib.util
import sys
import threading
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils import backend_registration

import _torch_tpu_probe
from torch_tpu import _C, _decompositions, _distributed, _integrations, _tpu


def _find_library(package: str, file_name: str) -> str:
    """Returns "" if the package is missing. It is not imported: that could start it."""
    try:
        spec = importlib.util.find_spec(package)
    except ModuleNotFoundError:
        return ""
    folders = (spec.submodule_search_locations or []) if spec else []
    paths = (Path(folder, file_name) for folder in folders)
    return next((str(path) for path in paths if path.is_file()), "")


def _end_step(*_: object) -> None:
    # A compiled step is a program of its own already.
    if not torch.compiler.is_compiling():
        _C.cut()


def _redirect_inductor() -> None:
    """Inductor has no hook by which a device could take over its graphs, so this wraps it."""
    compile_with_inductor: Any = torch._TorchCompileInductorWrapper.__call__

    def compile_by_device(self: Any, graph: Any, inputs: Any, **options: Any) -> Any:
        from torch_tpu import _compile  # Late, because it imports Dynamo.

        if _compile.uses_device(graph):
            return _compile.backend(graph, inputs)
        return compile_with_inductor(self, graph, inputs, **options)

    torch._TorchCompileInductorWrapper.__call__ = compile_by_device  # type: ignore[assignment]


def _autocast_to_bfloat16_on_every_thread() -> None:
    """PyTorch starts each thread with float16. A profiler is the one hook at a thread's start."""
    profiler = threading.getprofile()

    def start_thread(*_: object) -> None:
        sys.setprofile(profiler)
        torch.set_autocast_dtype("tpu", torch.bfloat16)

    torch.set_autocast_dtype("tpu", torch.bfloat16)
    threading.setprofile(start_thread)


def register() -> None:
    backend = torch._C._get_privateuse1_backend_name()
    if backend != "privateuseone":
        raise ImportError(
            f"torch_tpu needs PyTorch's one slot for an external device, but {backend!r} has it"
        )
    backend_registration.rename_privateuse1_backend("tpu")
    _C.register_device(
        _find_library("xla_plugins.xla_cpu_pjrt", "xla_cpu_pjrt.so"),
        _find_library("libtpu", "libtpu.so"),
        _torch_tpu_probe.count_tpu_devices(),
        _torch_tpu_probe.tpu_kind(),
    )
    _decompositions.register()
    torch._register_device_module("tpu", _tpu)
    backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)
    _redirect_inductor()
    _autocast_to_bfloat16_on_every_thread()
    _distributed.register()
    _integrations.install()

    # A step ends here, so every step is the same program whatever the loop does next.
    register_optimizer_step_post_hook(_end_step)
    # The plugin's threads must not be running programs while the process is torn down.
    atexit.register(_C.wait_for_launched_work)
