"""Runs the device out of memory, and checks that its tensors survive."""

import resource
from collections.abc import Callable
from pathlib import Path

import torch

import _torch_tpu_probe
from torch_tpu import _text, _tpu

HOST_ALLOWANCE = 512 << 20


def _cap_host_memory() -> None:
    """Lets this process grow by HOST_ALLOWANCE at most. The CPU plugin's memory is the host's."""
    data_pages = int(Path("/proc/self/statm").read_text().split()[5])
    cap = data_pages * resource.getpagesize() + HOST_ALLOWANCE
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY or cap < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))


def _block(size: int) -> torch.Tensor:
    return torch.ones(size // 4096, 1024, device="tpu")


def _one_tensor(total: int) -> None:
    _block(2 * total)[0, 0].item()


def _one_program(total: int) -> None:
    blocks = [_block(total // 3) for _ in range(4)]
    _tpu.synchronize()
    for block in blocks:
        block[0, 0].item()


def _many_programs(total: int) -> None:
    blocks = []
    for _ in range(20):
        blocks.append(_block(total // 16))
        _tpu.synchronize()


def _runs_out(allocate: Callable[[int], None], total: int) -> bool:
    try:
        allocate(total)
    except torch.OutOfMemoryError:
        return True
    return False


def out_of_memory() -> str:
    weight = torch.zeros(1 << 16).to("tpu")
    # The first program starts the compiler's threads, whose stacks would count against the cap.
    weight.sum().item()
    if not _torch_tpu_probe.count_tpu_devices() or "CPU plugin" in _tpu.get_device_name():
        _cap_host_memory()
    total = _tpu.mem_get_info()[1]
    for step, allocate in enumerate((_one_tensor, _one_program, _many_programs), start=1):
        way = allocate.__name__.replace("_", " ").strip()
        assert _runs_out(allocate, total), f"{way} took more than all memory, with no error"
        assert weight.add_(1).mean().item() == step, f"a tensor was lost when {way} did not fit"
    return f"recovered three times, with a limit of {_text.size(total)}"
