"""Plugs the device into PyTorch."""

import atexit
import contextlib
import os
import site
import sys
import sysconfig
import threading
from pathlib import Path
from typing import Any

import torch
from torch.utils import backend_registration

import _torch_tpu_probe
from torch_tpu import (
    _C,
    _decompositions,
    _distributed,
    _integrations,
    _interchange,
    _libraries,
    _saving,
    _steps,
    _tpu,
)


def _lend_interpreter() -> None:
    """Tells the extension which thread gets Ctrl-C, and which files are not the user's code."""
    ours = [f"{Path(file).parent}/" for file in (torch.__file__, __file__)]
    hidden = [*ours, contextlib.__file__, "<frozen", "<eval_with_key>"]
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    libraries = [f"{folder}/" for folder in installed]
    thread = threading.main_thread().ident or 0
    _C.lend_interpreter(thread, [*map(os.fsencode, hidden)], [*map(os.fsencode, libraries)])


def _finish() -> None:
    _distributed.leave_jobs()
    # After an uncaught exception, what is left on the tape is not worth compiling.
    has_crashed = hasattr(sys, "last_value")
    for message in _C.finish(not has_crashed):
        print(f"torch_tpu: the device found an error that nothing read: {message}", file=sys.stderr)


def _redirect_inductor() -> None:
    """Sends graphs of "tpu" tensors to our backend when torch.compile would call Inductor.

    `torch.compiler.set_default_backend` is not enough: libraries such as transformers ask for
    "inductor" by name.
    """
    compile_with_inductor: Any = torch._TorchCompileInductorWrapper.__call__

    def compile_by_device(self: Any, graph: Any, inputs: Any, **options: Any) -> Any:
        from torch_tpu import _compile  # Imported here, because Dynamo is slow to import.

        if _compile.uses_device(graph):
            return _compile.backend(graph, inputs, options=self.config)
        return compile_with_inductor(self, graph, inputs, **options)

    torch._TorchCompileInductorWrapper.__call__ = compile_by_device  # type: ignore[assignment]


def _autocast_to_bfloat16_on_every_thread() -> None:
    """Makes bfloat16 the default dtype of `torch.autocast("tpu")`.

    That default is per thread, and PyTorch starts each thread with float16. A profile function is
    Python's only hook at the start of a thread. Ours removes itself at its first call.
    """
    profiler = threading.getprofile()

    def start_thread(*_: object) -> None:
        sys.setprofile(profiler)
        torch.set_autocast_dtype("tpu", torch.bfloat16)

    torch.set_autocast_dtype("tpu", torch.bfloat16)
    threading.setprofile(start_thread)


def _skip_fast_paths_under_autocast() -> None:
    """The fused paths of attention and encoder layers ignore autocast, and look only for CUDA's."""

    def is_enabled_without_autocast() -> bool:
        # TorchScript compiles this function with those layers, and cannot read the flag.
        # It skips the branch that is not taken only if that is an `else`.
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return True
        else:
            # Dynamo traces PyTorch's getter only while that has its own name.
            return torch.backends.mha._is_fastpath_enabled and not torch.is_autocast_enabled("tpu")

    torch.backends.mha.get_fastpath_enabled = is_enabled_without_autocast


def register() -> None:
    backend = torch._C._get_privateuse1_backend_name()
    if backend != "privateuseone":
        raise ImportError(
            f"torch_tpu needs PyTorch's one slot for an external device, but {backend!r} has it"
        )
    backend_registration.rename_privateuse1_backend("tpu")
    _lend_interpreter()
    _C.register_device(
        _libraries.cpu_plugin(),
        _libraries.libtpu(),
        _torch_tpu_probe.count_tpu_devices(),
        _torch_tpu_probe.tpu_kind(),
    )
    _decompositions.register()
    torch._register_device_module("tpu", _tpu)
    backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)
    _redirect_inductor()
    _autocast_to_bfloat16_on_every_thread()
    _skip_fast_paths_under_autocast()
    _distributed.register()
    _integrations.install()
    _steps.register()
    _saving.register()
    _interchange.register()
    # The plugin's threads must not be running programs while the process is torn down.
    atexit.register(_finish)
