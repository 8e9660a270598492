"""Scripts that were written for PyTorch/XLA."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from trainings import by_hand

from forking import fork, run_script
from support import assert_matches_cpu, mesh_variables, run_command, run_python, with_gradients
from torch_tpu import xla_compat


@pytest.mark.parametrize(
    ("start", "devices"),
    [("launch", 1), ("spawn", 2), ("launch", 2)],
)
def test_a_script_runs_unchanged(tmp_path, start, devices):
    script = Path(__file__).with_name("xla_script.py")
    command = [sys.executable, "-m", "torch_tpu", "run", "--xla-compat", script]
    printed = run_command([*command, tmp_path / "saved", start], TORCH_TPU_CPU_DEVICES=devices)
    assert printed.stdout == f"{devices}.0 {devices - 1} CPU\n"
    torch.testing.assert_close(torch.load(tmp_path / "saved"), by_hand().state_dict())


def test_the_rest_names_its_replacement_and_libraries_are_not_fooled():
    run_python("""
        import pytest, torch_tpu
        torch_tpu.xla_compat.install()
        import torch_xla.core.xla_model as xm, torch_xla.distributed.spmd as xs
        with pytest.raises(AttributeError, match=r"xla_model.all_gather. Use torch.distributed"):
            xm.all_gather
        with pytest.raises(AttributeError, match="torch.tpu.sharding"):
            xs.XLAShardedTensor
        with pytest.raises(ImportError, match="torch.tpu.explain"):
            import torch_xla.debug.metrics
        with pytest.raises(ImportError, match="fully_shard"):
            import torch_xla.distributed.fsdp
        from accelerate import Accelerator
        assert Accelerator().device.type == "tpu"
    """)


def run_with_the_substitute(*arguments):
    xla_compat.install()
    run_script(*arguments)


def test_an_spmd_script_runs_unchanged(tmp_path):
    script = Path(__file__).with_name("xla_spmd_script.py")
    fork(run_with_the_substitute, script, tmp_path / "saved", TORCH_TPU_CPU_DEVICES=8)
    chips, shardings, weights = torch.load(tmp_path / "saved")
    assert chips == 8
    assert shardings == [(None, "data"), ("data", None), ("data", None), (None, None)]
    torch.testing.assert_close(weights, by_hand().state_dict())


def mark_views_and_make_mistakes():
    xla_compat.install()
    import torch_xla.distributed.spmd as xs

    # The script's axes cut across those of the device's mesh, which is a=2,b=3.
    mesh = xs.Mesh(range(6), (3, 2), ("x", "y"))
    x = torch.arange(72.0).view(6, 12).to("tpu")
    assert xs.mark_sharding(x, mesh, ("x", "y")) is x and torch.tpu.sharding(x) == ("b", "a")

    def write_through_views(x):
        mark = partial(xs.mark_sharding, mesh=mesh) if x.device.type == "tpu" else lambda t, **_: t
        product = x * 2
        mark(product[:3], partition_spec=("x", None)).mul_(3)
        return mark(product.t(), partition_spec=("y", "x")).relu_()

    assert_matches_cpu(with_gradients(write_through_views), torch.randn(6, 12))
    mistakes = {"no axis 'z'": ("z", None), "only one": ("x", 0), "each of 2": ("x",)}
    for message, spec in mistakes.items():
        with pytest.raises(ValueError, match=message):
            xs.mark_sharding(x, mesh, spec)
    with pytest.raises(ValueError, match="all 6 chips"):
        xs.Mesh(range(4), (2, 2))


def test_mark_sharding_takes_any_mesh_and_keeps_the_gradients_of_views():
    fork(mark_views_and_make_mistakes, **mesh_variables("a=2,b=3"))
