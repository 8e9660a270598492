"""The substitute for `torch_xla.runtime`. As under torchrun, each rank has one device."""

import math
import os

from torch_tpu import _C, _tpu

from . import _missing

__getattr__ = _missing.attributes_of(__name__)

_has_asked_for_spmd = False


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def global_ordinal() -> int:
    return int(os.environ.get("RANK", 0))


def local_ordinal() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def local_process_count() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def addressable_device_count() -> int:
    return 1 if world_size() > 1 else _tpu.device_count()


def global_device_count() -> int:
    return world_size() * addressable_device_count()


def device_type() -> str:
    return "CPU" if "CPU plugin" in _tpu.get_device_name() else "TPU"


def use_spmd(auto: bool = False) -> None:
    global _has_asked_for_spmd
    if not os.environ.get("TORCH_TPU_MESH", "").strip():
        _tpu.set_mesh("all")
    _has_asked_for_spmd = True


def is_spmd() -> bool:
    # Asking the extension would start the device, after which `use_spmd` would come too late.
    if _tpu.is_initialized():
        return _has_asked_for_spmd or bool(_C.mesh_axes())
    shape = os.environ.get("TORCH_TPU_MESH", "").strip().lower()
    return _has_asked_for_spmd or shape not in ("", "off")


def addressable_runtime_device_count() -> int:
    """Counts chips, where the other functions count a mesh as one device."""
    if is_spmd():
        return math.prod(size for _, size in _C.mesh_axes())
    return addressable_device_count()


def global_runtime_device_count() -> int:
    return world_size() * addressable_runtime_device_count()


process_count = world_size
process_index = global_ordinal
local_device_count = _tpu.device_count

if os.environ.get("XLA_USE_SPMD") == "1":
    use_spmd()
