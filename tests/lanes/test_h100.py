"""Programs and plans through a real accelerator's compiler. An H100 is a GPU, and not a TPU."""

import json
import sys

import pytest
import torch
import tpu_compiler
from torch import nn

from support import run_command
from torch_tpu import _libraries

WIDTH, DEPTH, TOKENS = 4096, 2, 256
SCRIPT = """
import torch
model = torch.nn.Linear(1024, 1024, bias=False, device="tpu")
optimizer = torch.optim.SGD(model.parameters())
model(torch.ones(8, 1024, device="tpu")).sum().backward()
optimizer.step()
"""


@pytest.fixture(autouse=True)
def cuda_plugin(monkeypatch):
    if obstacle := tpu_compiler.h100_obstacle():
        pytest.skip(obstacle)
    monkeypatch.syspath_prepend(tpu_compiler.CUDA_PACKAGES)
    # If JAX has been imported, its own package of that name hides the folder.
    monkeypatch.delitem(sys.modules, "jax_plugins", raising=False)


def test_a_plan_follows_from_arithmetic():
    # A plan also counts what earlier tests have left on the device.
    others_bytes = torch.tpu.memory_allocated() + (2 << 20)
    with torch.tpu.plan("h100") as plan:
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, False, "tpu") for _ in range(DEPTH)))
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(TOKENS, WIDTH, device="tpu")).square().mean().backward()
        optimizer.step()
    weights = DEPTH * WIDTH**2
    assert 4 * weights <= plan.weight_bytes <= 4 * weights + others_bytes
    # Weights, gradients and two moments.
    assert 16 * weights <= plan.peak_bytes <= 4.3 * 4 * weights + others_bytes
    # The first layer's input needs no gradient.
    assert plan.flops == (6 - 2 / DEPTH) * weights * TOKENS
    assert plan.bound == "memory" and plan.min_seconds >= 5 * 4 * weights / 3352e9
    assert plan.fits and plan.hbm_bytes == 84942979072
    assert str(plan).startswith("Fits on one h100 device")


def test_a_program_whose_temporaries_do_not_fit_is_an_answer():
    with torch.tpu.plan("h100") as plan:
        x = torch.empty(1 << 18, 128, device="tpu").fill_(2)
        scores = (x @ x.t()).tanh() @ x
    assert not plan.fits and plan.temporary_bytes >= 4 * len(scores) ** 2


@pytest.mark.whole_lane
def test_the_command_plans_a_script(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "torch_tpu", "plan", "--chip", "h100", "--json", script]
    plan = json.loads(run_command(command, PYTHONPATH=tpu_compiler.CUDA_PACKAGES).stdout)
    assert plan["chip"] == "h100" and plan["fits"] and plan["weight_bytes"] == 4 << 20


def test_a_missing_package_is_named(monkeypatch, tmp_path):
    for found in ("", str(tmp_path / "jax_plugins" / "xla_cuda13" / "xla_cuda_plugin.so")):
        monkeypatch.setattr(_libraries, "_find", lambda *_, found=found: found)
        with pytest.raises(ImportError, match=r"pip install .*nvidia-nvvm"), torch.tpu.plan("h100"):
            pass


def test_a_bad_program_is_reported(tmp_path):
    (tmp_path / "call.mlir").write_text("""
        func.func @main(%x: tensor<8xf32>) -> tensor<4xf32> {
          %y = stablehlo.reshape %x : (tensor<8xf32>) -> tensor<4xf32>
          return %y : tensor<4xf32>
        }
    """)
    (error,) = tpu_compiler.compile_for("h100", [tmp_path / "call.mlir"])
    assert "number of output elements" in error
