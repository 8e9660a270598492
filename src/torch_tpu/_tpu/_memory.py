"""Memory statistics, in bytes.

"Allocated" counts live tensors, computed yet or not, as CUDA would. "Reserved" counts the buffers
that really exist, and its peak includes the scratch memory of running programs.
"""

from typing import Any

import torch
from torch.types import Device

from torch_tpu._text import columns, size
from torch_tpu._tpu._devices import get_device_name, index_of


def memory_allocated(device: Device = None) -> int:
    """Returns the bytes of all live tensors on the device, whether computed yet or not."""
    return torch.accelerator.memory_allocated(index_of(device))


def max_memory_allocated(device: Device = None) -> int:
    """Returns the highest ``memory_allocated()`` since the peaks were last reset."""
    return torch.accelerator.max_memory_allocated(index_of(device))


def memory_reserved(device: Device = None) -> int:
    """Returns the bytes of the buffers that really exist on the device.

    This can be less than ``memory_allocated()``, because a tensor has no buffer until it is
    computed.
    """
    return torch.accelerator.memory_reserved(index_of(device))


def max_memory_reserved(device: Device = None) -> int:
    """Returns the highest ``memory_reserved()``, including the scratch memory of running programs.

    Compare this figure with the device's memory to see how close a job is to running out.
    """
    return torch.accelerator.max_memory_reserved(index_of(device))


def memory_stats(device: Device = None) -> dict[str, Any]:
    """Returns current and peak memory figures, under the keys of ``torch.cuda.memory_stats``."""
    return torch.accelerator.memory_stats(index_of(device))


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    """Returns the current and peak memory figures as a table. ``abbreviated`` has no effect."""
    free, total = mem_get_info(device)
    title = f"tpu:{index_of(device)}, {get_device_name(device)}: {size(free)} of {size(total)} free"
    rows = [
        ["", "Current", "Peak"],
        ["Allocated", size(memory_allocated(device)), size(max_memory_allocated(device))],
        ["Reserved", size(memory_reserved(device)), size(max_memory_reserved(device))],
    ]
    return "\n".join([title, *columns(rows)])


def reset_peak_memory_stats(device: Device = None) -> None:
    """Resets ``max_memory_allocated()`` and ``max_memory_reserved()`` to the current values."""
    torch.accelerator.reset_peak_memory_stats(index_of(device))


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """Returns the device's free and total bytes. On the CPU plugin, these are the host's."""
    return torch.accelerator.get_memory_info(index_of(device))


def empty_cache() -> None:
    """Frees the deleted tensors that recorded ops still need, and unloads idle executables."""
    torch.accelerator.empty_cache()
