"""`python -m torch_tpu`"""

import json
import subprocess
import sys

import pytest
import strict_plugin
import torch
import tpu_compiler

from support import environment_with, run_python

SCRIPT = """
import sys, torch, torch.distributed as dist
if "--ddp" in sys.argv:
    dist.init_process_group()
model = torch.nn.Linear(1024, 1024, bias=False).to("tpu")
if dist.is_initialized():
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters())
while True:
    loss = model(torch.ones(8, 1024, device="tpu")).sum()
    loss.backward()
    print(loss.item())
    try:
        optimizer.step()
    except Exception:
        pass
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    return tmp_path / "train.py"


def tool(*arguments, status=0, **variables):
    command = [sys.executable, "-m", "torch_tpu", *map(str, arguments)]
    environment = environment_with(**variables)
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == status, process.stdout + process.stderr
    return process.stdout


@pytest.mark.needs_libtpu
def test_plan_stops_an_endless_script(script):
    options = ["--chip", "v5e", "--steps", 2, "--world-size", 4, "--json"]
    printed = tool("plan", *options, script, "--ddp", PYTHONPATH=tpu_compiler.LIBTPU.parents[1])
    plan = json.loads(printed)
    assert plan["fits"] and plan["steps"] == 2 and plan["weight_bytes"] == 4 << 20
    assert plan["made_up_reads"] == [{"place": f"{script}:12", "tensor": "float32[]", "count": 2}]


def test_explain(script):
    printed = tool("explain", "--steps", 3, script)
    assert f"{script}:12\n    read x3" in printed and "cut x3" in printed


def test_the_doctor_passes_a_sound_installation():
    printed = tool("doctor")
    assert torch.__version__ in printed and "xla_cpu_pjrt.so" in printed and "not a TPU" in printed
    assert printed.count(" ok in ") == 8


def test_the_doctor_fails_with_advice():
    printed = tool(
        "doctor", status=1, STRICT_LACKS="Executable_Serialize", **strict_plugin.VARIABLES
    )
    assert printed.count(" ok in ") == 7 and "TORCH_TPU_CACHE_DIR=off works" in printed
    assert "fused, per_op, blocking" in tool("doctor", status=1, TORCH_TPU_MODE="fast")


def test_the_doctor_outlives_a_plugin_that_aborts():
    printed = tool("doctor", status=1, XLA_FLAGS="--xla_no_such_flag")
    assert "crashed or hung during the check of" in printed


def test_the_cache_is_shown_and_only_its_entries_are_cleared(tmp_path):
    code = "import torch, torch_tpu; torch.ones(2, device='tpu').sum().item()"
    run_python(code, TORCH_TPU_CACHE_DIR=tmp_path)
    (notes := tmp_path / "executables" / "notes.txt").touch()
    assert tool("cache", TORCH_TPU_CACHE_DIR=tmp_path).startswith(f"{tmp_path}: 1 programs")
    assert "0 programs" in tool("cache", "--clear", TORCH_TPU_CACHE_DIR=tmp_path)
    assert list(notes.parent.iterdir()) == [notes]
