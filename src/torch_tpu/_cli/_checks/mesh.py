"""Checks that the chips of a host work as one device."""

import math
import os

import torch
from torch.testing import assert_close

from torch_tpu import _C, _text, _tpu
from torch_tpu._cli._checks import Skipped


def requested() -> str:
    """Returns the mesh that the user has asked for, or "". This does not start the device."""
    shape = os.environ.get("TORCH_TPU_MESH", "").strip()
    return "" if shape.lower() == "off" else shape


def partitioned() -> str:
    try:
        axes = dict(_C.mesh_axes())
    except NotImplementedError:
        raise Skipped("a mesh cannot span several hosts") from None
    chips = math.prod(axes.values())
    if chips == 1:
        raise Skipped("needs 2 devices")

    # Sums of small integers are exact in any order.
    x = torch.randint(-3, 4, (64 * chips, 256 * chips)).float()
    split = x.to("tpu")
    assert any(_tpu.sharding(split)), "a large upload was not split"
    assert torch.equal(split.cpu(), x), "a split tensor changed on its way to the chips and back"

    for spec in ((tuple(axes), None), (None, tuple(axes))):
        operand = _tpu.shard(split, spec)
        assert_close((operand @ operand.t()).cpu(), x @ x.t(), rtol=0, atol=0)

    _tpu.reset_peak_memory_stats()
    before, sharding = _tpu.memory_reserved(), _tpu.sharding(split)
    split.mul_(3)
    _tpu.synchronize()
    assert _tpu.max_memory_reserved() - before < x.nbytes, "an update in place took new buffers"
    assert _tpu.sharding(split) == sharding, "an update in place changed a tensor's sharding"
    assert torch.equal(split.cpu(), x * 3), "an update in place was lost"
    return _text.mesh_shape(axes)
