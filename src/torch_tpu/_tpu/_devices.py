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
    """Returns whether there is a device: a TPU, or XLA's CPU plugin in its place."""
    return device_count() > 0


def device_count() -> int:
    """Returns the number of devices, without claiming any chip."""
    return _C.device_count()


def init() -> None:
    """Starts the plugin, which otherwise happens when the device is first used."""
    _C.initialize()


def is_initialized() -> bool:
    """Returns whether the plugin has been started in this process."""
    return _C.is_initialized() and not _C.is_forked_child()


def current_device() -> int:
    """Returns the index that plain "tpu" stands for on this thread."""
    return _C.current_device()


def set_device(device: Device) -> None:
    """Sets the current device. A negative index changes nothing."""
    if not (isinstance(device, int) and device < 0):
        torch.accelerator.set_device_index(index_of(device))


class device:
    """A context in which the given device is the current one."""

    def __init__(self, device: Device) -> None:
        self.idx = device if isinstance(device, int) else index_of(device)
        self.prev_idx = -1

    def __enter__(self) -> None:
        self.prev_idx = current_device()
        set_device(self.idx)

    def __exit__(self, *exception: object) -> None:
        set_device(self.prev_idx)


class device_of(device):
    """A context in which a tensor's or storage's device is the current one, if it is a TPU."""

    def __init__(self, obj: torch.Tensor | torch.UntypedStorage) -> None:
        super().__init__(obj.device if obj.device.type == "tpu" else -1)


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    total_memory: int


def get_device_name(device: Device = None) -> str:
    """Returns the kind of chip, or says that XLA's CPU plugin stands in for one."""
    return _C.device_name(index_of(device))


def get_device_properties(device: Device = None) -> DeviceProperties:
    """Returns the device's name and the size of its memory in bytes."""
    _, total = torch.accelerator.get_memory_info(index_of(device))
    return DeviceProperties(get_device_name(device), total)


def synchronize(device: Device = None) -> None:
    """Runs all recorded work, waits for it, and raises any error that it had."""
    torch.accelerator.synchronize(index_of(device))
