"""The notebooks of the user guide run, and print what their text says they will."""

import re
import sys
from pathlib import Path

import pytest
import tpu_compiler

from forking import fork, run_script
from support import run_command, suite_variables

FOLDER = Path(__file__).parents[1] / "notebooks"
# Patterns that each notebook's output must hold.
NOTEBOOKS = {
    # This notebook compares its losses with the CPU's by itself.
    "01_first_steps": [r"XLA CPU plugin \(not a TPU\)"],
    "02_eager_execution": [
        r"before the read: 0\nvalue: 7\.6138\d*\nprograms run after it: 1\n",
        r"\[9\.0, 1\.25\]\ncompilations: 0\n",
        r"\[\[0\., 5\., 0\.\],\s+\[0\., 5\., 0\.\]\]",
        r"index 10 is out of bounds",
    ],
    "03_torch_compile": [
        r"eager: \d+ µs a call\ncompiled: \d+ µs a call",
        r"\[0\.6000, 0\.8000\], device='tpu:0'",
        r"stablehlo\.tanh",
    ],
    "04_changing_shapes": [r"went from 5 to 6", r"went from 6 to 7"],
    "05_mixed_precision": [
        r"highest \d\.\de-07",
        r"torch\.bfloat16 \d\.\de-03",
        r"step 0: loss 1\.3",
        r"step 30: loss 0\.00",
    ],
    "06_llm_inference": [
        r"(The capital of France is Paris\.\n.* tokens a second\)\n){3}",
        r"Allocated +51\d\.\d+ MiB",
    ],
    "07_distributed": [
        r"DistributedDataParallel: loss 0\.1046, this rank holds \[16, 8\]",
        r"fully_shard: loss 0\.1046, this rank holds \[8, 8\]",
    ],
    "08_planning_and_profiling": [
        r"cut x3, .*: an optimizer steps",
        r"went from 32 to 20",
        r"tpu::execution +x3",
    ],
    "09_custom_kernels": [
        r"\[ 1,  3,  8, 32\], device='tpu:0'",
        r"\[0\.2764, 0\.5000, 0\.8536\], device='tpu:0'",
        r"\[10\., 10\., 10\., 10\.\], device='tpu:0'",
    ],
}


def test_no_notebook_is_left_out():
    assert sorted(path.stem for path in FOLDER.glob("*.py")) == list(NOTEBOOKS)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook(name):
    variables = suite_variables() | {"JAX_PLATFORMS": "cpu"}
    printed = fork(run_script, FOLDER / f"{name}.py", **variables).stdout
    for pattern in NOTEBOOKS[name]:
        assert re.search(pattern, printed), f"{pattern} is not in:\n{printed}"


@pytest.mark.needs_libtpu
def test_the_planning_notebook_makes_its_plans():
    command = [sys.executable, FOLDER / "08_planning_and_profiling.py"]
    printed = run_command(command, PYTHONPATH=tpu_compiler.LIBTPU.parents[1]).stdout
    assert "Does not fit on one v5e" in printed
