"""Counting, naming and choosing devices."""

from dataclasses import dataclass

import torch
from torch.types import Device

from torch_tpu import _C


def index_of(device: Device) -> int:
    """Returns the index of a "tpu" device. None and plain "tpu" mean the current one."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "tpu":
            raise ValueError(f"Expected a tpu device, but got: {device}")
        device = device.index
    if device is None:
        return current_device()
    if not 0 <= device < device_count():
        raise ValueError(f"there is no device tpu:{device}; found {device_count()}")
    return device


def is_available() -> bool:
    """Returns whether "tpu" can be used. Without a TPU, it runs on XLA's CPU plugin."""
    return device_count() > 0


def device_count() -> int:
    """Returns the number of "tpu" devices. Calling this does not claim a chip for the process."""
    return _C.device_count()


def init() -> None:
    """Starts the runtime, which claims the chips. The first use of the device does this for you."""
    _C.initialize()


def is_initialized() -> bool:
    """Returns whether the runtime has been started in this process."""
    return _C.is_initialized() and not _C.is_forked_child()


def current_device() -> int:
    """Returns the index of this thread's current device, which "tpu" without an index means."""
    return _C.current_device()


def set_device(device: Device) -> None:
    """Sets this thread's current device. A negative index changes nothing."""
    if not (isinstance(device, int) and device < 0):
        torch.accelerator.set_device_index(index_of(device))


class device:
    """A context manager that makes a device the current one. A negative index changes nothing."""

    def __init__(self, device: Device) -> None:
        self.idx = device if isinstance(device, int) else index_of(device)
        self.prev_idx = -1

    def __enter__(self) -> None:
        self.prev_idx = current_device()
        set_device(self.idx)

    def __exit__(self, *exception: object) -> None:
        set_device(self.prev_idx)


class device_of(device):
    """A context manager that makes the device of a tensor or storage the current one.

    It changes nothing if ``obj`` is not on a "tpu" device.
    """

    def __init__(self, obj: torch.Tensor | torch.UntypedStorage) -> None:
        super().__init__(obj.device if obj.device.type == "tpu" else -1)


@dataclass(frozen=True)
class DeviceProperties:
    """The result of ``get_device_properties()``."""

    #: The same text as ``get_device_name()`` returns.
    name: str
    #: The size of the device's memory in bytes.
    total_memory: int


def get_device_name(device: Device = None) -> str:
    """Returns the kind of chip. Without a TPU, the name contains "CPU plugin"."""
    return _C.device_name(index_of(device))


def get_device_properties(device: Device = None) -> DeviceProperties:
    """Returns an object with the device's ``name``, and its ``total_memory`` in bytes."""
    _, total = torch.accelerator.get_memory_info(index_of(device))
    return DeviceProperties(get_device_name(device), total)


def synchronize(device: Device = None) -> None:
    """Runs every op that has been recorded for the device, and waits until all have finished.

    Ops run later than the line that calls them, so call this before reading a clock. If one of
    this thread's ops has failed and its error has not been raised yet, it is raised here.
    """
    torch.accelerator.synchronize(index_of(device))
