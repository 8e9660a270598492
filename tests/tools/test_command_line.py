"""The commands of `python -m torch_tpu`."""

import json
import runpy
import subprocess
import sys

import pytest
import strict_plugin
import torch
import tpu_compiler
from mock_compiler import MockCompiler

from forking import fork, fork_python
from support import run_command
from torch_tpu import _plan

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


def exit_status_of(*arguments):
    sys.argv[1:] = map(str, arguments)
    with pytest.raises(SystemExit) as ending:
        runpy.run_module("torch_tpu", run_name="__main__")
    return ending.value.code or 0


def tool(*arguments, status=0, **variables):
    finished = fork(exit_status_of, *arguments, **variables)
    assert finished.value == status, finished.stdout + finished.stderr
    return finished.stdout


def exit_status_with_the_mock_compiler(*arguments):
    _plan.Compiler = MockCompiler
    return exit_status_of(*arguments)


@pytest.mark.parametrize(
    "compiler", ["mock", pytest.param("libtpu", marks=pytest.mark.needs_libtpu)]
)
def test_plan_stops_an_endless_script(script, compiler):
    options = ["--chip", "v5e", "--steps", 2, "--world-size", 4, "--json"]
    arguments = ["plan", *options, script, "--ddp"]
    if compiler == "mock":
        finished = fork(exit_status_with_the_mock_compiler, *arguments)
        assert finished.value == 0
    else:
        command = [sys.executable, "-m", "torch_tpu", *arguments]
        finished = run_command(command, PYTHONPATH=tpu_compiler.LIBTPU.parents[1])
    plan = json.loads(finished.stdout)
    assert plan["fits"] and plan["steps"] == 2 and plan["weight_bytes"] == 4 << 20
    assert plan["made_up_reads"] == [{"place": f"{script}:12", "tensor": "float32[]", "count": 2}]


def test_plan_compares_several_sizes(script, monkeypatch, capsys):
    def run_with_the_mock_compiler(command, **_):
        assert command[:3] == [sys.executable, "-m", "torch_tpu"]
        finished = fork(exit_status_with_the_mock_compiler, *command[3:])
        return subprocess.CompletedProcess(command, finished.value, f"{finished.stdout}Bye\n")

    monkeypatch.setattr(subprocess, "run", run_with_the_mock_compiler)
    monkeypatch.setattr(sys, "argv", ["torch_tpu"])
    assert exit_status_of("plan", "--chip", "v5e", "--world-size", "8,256", script, "--ddp") == 0
    _, headings, few, many, assumptions, warning = capsys.readouterr().out.splitlines()
    assert "full overlap" in headings and "45 GB/s" in assumptions and "made-up" in warning
    # An all-reduce sends the 4 MiB of gradients twice, less the rank's own part.
    assert few.split()[0] == "8" and "yes  7.00 MiB" in few
    assert many.split()[0] == "256" and "yes  7.97 MiB" in many


def test_explain(script):
    printed = tool("explain", "--steps", 3, script)
    # The rows under a source line are ordered by the time that they took.
    _, line, rest = printed.partition(f"{script}:12\n")
    rows = rest.partition("\n\n")[0].splitlines()
    assert line and any(row.startswith("    read x3,") for row in rows), printed
    assert "cut x3" in printed


def test_the_doctor_passes_a_sound_installation():
    printed = run_command([sys.executable, "-m", "torch_tpu", "doctor"]).stdout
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
    fork_python(code, TORCH_TPU_CACHE_DIR=tmp_path)
    (notes := tmp_path / "executables" / "notes.txt").touch()
    assert tool("cache", TORCH_TPU_CACHE_DIR=tmp_path).startswith(f"{tmp_path}: 1 programs")
    assert "0 programs" in tool("cache", "--clear", TORCH_TPU_CACHE_DIR=tmp_path)
    assert list(notes.parent.iterdir()) == [notes]
