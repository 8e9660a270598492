"""What overlaps in XLA's schedule for eight H100s. An H100 is a GPU, and not a TPU."""

import importlib
import sys
from pathlib import Path

import pytest
import tpu_compiler

SCHEDULE = """
%gather (x: bf16[8]) -> bf16[64] {
  ROOT %g = bf16[64]{0} all-gather(%x), replica_groups={{0,1,2,3,4,5,6,7}}, dimensions={0}
}

ENTRY %main (x: bf16[8]) -> bf16[8] {
  %first = ((bf16[8]{0}), bf16[64]{0}) async-start(%x), calls=%gather
  %gemm = (bf16[8]{0}, s8[4]{0}) custom-call(%x, %x), custom_call_target="__cublas$gemm"
  %a = bf16[64]{0} async-done(%first)
  %second = ((bf16[8]{0}), bf16[64]{0}) async-start(%x), calls=%gather
  %copy = bf16[8]{0} fusion(%gemm), kind=kLoop, calls=%fused
  %b = bf16[64]{0} async-done(%second)
  %third = bf16[8]{0} all-reduce-start(%x), replica_groups={{0,1,2,3,4,5,6,7}}, to_apply=%add
  %c = bf16[8]{0} all-reduce-done(%third)
  ROOT %d = bf16[8]{0} reduce-scatter(%b), replica_groups={{0,1,2,3,4,5,6,7}}, to_apply=%add
}
"""


@pytest.fixture
def overlap(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("overlap")


def test_a_schedule_tells_what_runs_beside_each_collective(overlap):
    assert overlap.collectives_in(SCHEDULE) == [
        ("all-gather", 112, True, True),
        ("all-gather", 112, True, False),
        ("all-reduce", 28, False, False),
        ("reduce-scatter", 112, False, False),
    ]


@pytest.mark.whole_lane
def test_most_of_fsdps_gathers_and_reductions_run_beside_a_product(overlap, monkeypatch):
    if obstacle := tpu_compiler.h100_obstacle():
        pytest.skip(obstacle)
    # The benchmark hides JAX's package of this name, to find the CUDA plugin.
    monkeypatch.delitem(sys.modules, "jax_plugins", raising=False)
    collectives = overlap.collectives_of_a_step(8, "large")
    for op, count in (("all-gather", 17), ("reduce-scatter", 9)):
        overlapping = [found.has_product for found in collectives if found.op == op]
        assert len(overlapping) == count and sum(overlapping) > count / 2
