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
    """Returns the size of all live tensors."""
    return torch.accelerator.memory_allocated(index_of(device))


def max_memory_allocated(device: Device = None) -> int:
    """Returns the peak of `memory_allocated`."""
    return torch.accelerator.max_memory_allocated(index_of(device))


def memory_reserved(device: Device = None) -> int:
    """Returns the size of all buffers on the device."""
    return torch.accelerator.memory_reserved(index_of(device))


def max_memory_reserved(device: Device = None) -> int:
    """Returns the peak of `memory_reserved` plus the scratch memory of programs."""
    return torch.accelerator.max_memory_reserved(index_of(device))


def memory_stats(device: Device = None) -> dict[str, Any]:
    """Returns the same figures under the keys of `torch.cuda.memory_stats`."""
    return torch.accelerator.memory_stats(index_of(device))


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    """Returns the same figures as a table, which is short whether `abbreviated` or not."""
    free, total = mem_get_info(device)
    title = f"tpu:{index_of(device)}, {get_device_name(device)}: {size(free)} of {size(total)} free"
    rows = [
        ["", "Current", "Peak"],
        ["Allocated", size(memory_allocated(device)), size(max_memory_allocated(device))],
        ["Reserved", size(memory_reserved(device)), size(max_memory_reserved(device))],
    ]
    return "\n".join([title, *columns(rows)])


def reset_peak_memory_stats(device: Device = None) -> None:
    """Starts both peaks again from their current values."""
    torch.accelerator.reset_peak_memory_stats(index_of(device))


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """Returns the device's free and total memory. The CPU plugin's are the host's."""
    return torch.accelerator.get_memory_info(index_of(device))


def empty_cache() -> None:
    """Launches recorded work, which frees the deleted tensors that it still had to read."""
    torch.accelerator.empty_cache()
