"""Checks that one process can run the programs that another has left in the disk cache."""

import torch
from torch.testing import assert_close

from torch_tpu import _C, _tpu
from torch_tpu._cli._checks import Skipped


def write() -> None:
    if not _C.paths()["cache"]:
        raise Skipped("your settings turn the disk cache off")
    x = torch.randn(256, 256)
    on_device = x.to("tpu")
    assert_close(on_device.sum(0).cpu(), x.sum(0), rtol=1e-3, atol=1e-3)
    # This update donates its buffer, which the stored program has to remember.
    assert_close(on_device.mul_(2).cpu(), x * 2)


def read() -> str:
    write()
    metrics = _tpu.metrics()
    assert metrics["compilations"] == 0, "a second process compiled the same program again"
    return f"a second process loaded {metrics['disk_cache_hits']} programs"
