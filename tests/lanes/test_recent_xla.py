"""What has gone wrong on a newer XLA. pytest's --recent-xla runs other tests on that plugin."""

import sys

import collectives
import pytest
import torch
from lanes import recent_xla
from ranks import on_threads

from forking import fork
from support import assert_matches_cpu, run_command

pytestmark = pytest.mark.skipif(bool(recent_xla.obstacle()), reason=str(recent_xla.obstacle()))


def test_the_doctor_passes_with_two_devices():
    command = [sys.executable, "-m", "torch_tpu", "doctor"]
    printed = run_command(command, **recent_xla.variables()).stdout
    assert recent_xla.PATH.name in printed and "All checks passed." in printed


def test_collectives_find_each_other():
    checks = collectives.check_each_kind, collectives.check_subgroups
    on_threads(4, *checks, **recent_xla.variables())


def divide_by_scalars():
    def quotients(x):
        return x / 3, torch.div(41 * x, 41, rounding_mode="trunc"), torch.floor(41 * x / 41)

    assert_matches_cpu(quotients, torch.arange(1000.0), rtol=0, atol=0)

    def of_broadcasts(x):
        rows = x[:, None].expand(-1, 3)
        integers = x.int()[:, None].expand(-1, 3)
        return rows / 41, integers / 41, x[7] / rows, x[287].expand(5, 3) / 41, rows / x[:3]

    assert_matches_cpu(of_broadcasts, torch.arange(1.0, 301), rtol=0, atol=0)


def test_division_by_a_scalar_is_exact():
    fork(divide_by_scalars, **recent_xla.variables())
