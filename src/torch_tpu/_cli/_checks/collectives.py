"""Checks collectives between processes. Every rank calls the same function, on its own chip."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing import assert_close

from torch_tpu import _tpu
from torch_tpu._cli._checks import Skipped


@contextmanager
def _joined(least_ranks: int) -> Iterator[list[int]]:
    """Joins the default process group, and yields its ranks."""
    if int(os.environ["WORLD_SIZE"]) < least_ranks:
        raise Skipped(f"needs {least_ranks} devices")
    _tpu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("tpu_dist")
    yield list(range(dist.get_world_size()))
    dist.barrier()
    dist.destroy_process_group()


def _data(rank: int, rows: int) -> Tensor:
    """Returns small integers that differ between ranks, and whose sums are exact in bfloat16."""
    return torch.arange(rows * 8.0).view(rows, 8) % 3 + rank


def _check_group(ranks: list[int], group: dist.ProcessGroup | None) -> None:
    def expect(name: str, found: Tensor, expected: Tensor) -> None:
        assert_close(found.cpu(), expected, msg=lambda text: f"{name} among {ranks}: {text}")

    position, size = ranks.index(dist.get_rank()), len(ranks)
    inputs = torch.stack([_data(rank, size) for rank in ranks])
    own = inputs[position].to("tpu")

    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        total = own.to(dtype, copy=True)
        dist.all_reduce(total, group=group)
        expect(f"all_reduce in {dtype}", total, inputs.sum(0).to(dtype))

    received = own.clone()
    dist.broadcast(received, ranks[-1], group=group)
    expect("broadcast", received, inputs[-1])

    gathered = [torch.empty_like(own) for _ in ranks]
    dist.all_gather(gathered, own, group=group)
    expect("all_gather", torch.stack(gathered), inputs)

    row = torch.empty_like(own[0])
    dist.reduce_scatter(row, list(own), group=group)
    expect("reduce_scatter", row, inputs.sum(0)[position])

    dist.all_to_all_single(received, own, group=group)
    expect("all_to_all", received, inputs[:, position])


def _process_bounds() -> str:
    # The extension sets this variable for libtpu, and os.environ does not see such changes.
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    return os.fsdecode(getenv(b"TPU_PROCESS_BOUNDS") or b"")


def all_chips() -> str:
    with _joined(least_ranks=2) as ranks:
        _check_group(ranks, None)
    bounds = _process_bounds()
    return f"{len(ranks)} processes" + (f", with the bounds {bounds}" if bounds else "")


def subgroups() -> str:
    with _joined(least_ranks=4) as ranks:
        half = len(ranks) // 2
        # The last pair stands for chips that are not neighbors, while the other chips are idle.
        parts = [ranks[:half], ranks[half:], ranks[::2], ranks[1::2], [ranks[0], ranks[-1]]]
        for part in parts:
            group = dist.new_group(part)
            if dist.get_rank() in part:
                _check_group(part, group)
    return " ".join(map(str, parts))


def send_and_receive() -> str:
    with _joined(least_ranks=2) as ranks:
        for source, target in zip(ranks, [*ranks[1:], 0], strict=True):
            if dist.get_rank() == source:
                dist.send(_data(source, 4).to("tpu"), target)
            elif dist.get_rank() == target:
                received = torch.empty(4, 8, device="tpu")
                dist.recv(received, source)
                assert_close(received.cpu(), _data(source, 4))
    return f"round a ring of {len(ranks)} processes"
