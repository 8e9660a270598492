"""The substitute for `torch_xla.runtime`. As under torchrun, each rank has one device."""

import os

from torch_tpu import _tpu

from . import _missing

__getattr__ = _missing.attributes_of(__name__)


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


def is_spmd() -> bool:
    return False


process_count = world_size
process_index = global_ordinal
local_device_count = _tpu.device_count
global_runtime_device_count = global_device_count
