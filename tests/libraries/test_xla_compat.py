"""Scripts that were written for PyTorch/XLA."""

import sys
from pathlib import Path

import pytest
import torch
from trainings import by_hand

from support import run_command, run_python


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
        import torch_xla.core.xla_model as xm, torch_xla.runtime as xr
        with pytest.raises(AttributeError, match=r"xla_model.all_gather. Use torch.distributed"):
            xm.all_gather
        with pytest.raises(AttributeError, match="DTensor"):
            xr.use_spmd()
        with pytest.raises(ImportError, match="torch.tpu.explain"):
            import torch_xla.debug.metrics
        with pytest.raises(ImportError, match="DTensor"):
            import torch_xla.distributed.spmd
        from accelerate import Accelerator
        assert Accelerator().device.type == "tpu"
    """)
