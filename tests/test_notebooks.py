"""The user guide runs."""

import sys
from pathlib import Path

import pytest
import tpu_compiler

from support import QUICK_COMPILES, run_command

# What each prints, if all is well.
NOTEBOOKS = {
    "01_first_steps": "not a TPU",
    "02_eager_execution": "before the read: 0\nvalue: 7.6",
    "03_torch_compile": "tensor([0.6000, 0.8000]",
    "04_changing_shapes": "went from 6 to 7",
    "05_mixed_precision": "step 30: loss 0.0",
    "06_llm_inference": "is Paris",
    "07_distributed": "this rank holds [8, 8]",
    "08_planning_and_profiling": "Does not fit on one v5e",
    "09_custom_kernels": "tensor([ 1,  3,  8, 32]",
}
MARKS = {
    "01_first_steps": [pytest.mark.slow],
    "04_changing_shapes": [pytest.mark.slow],
    "05_mixed_precision": [pytest.mark.slow],
    "06_llm_inference": [pytest.mark.slow],
    "07_distributed": [pytest.mark.slow],
    "08_planning_and_profiling": [pytest.mark.slow, pytest.mark.needs_libtpu],
}
FOLDER = Path(__file__).parents[1] / "notebooks"


def test_none_is_left_out():
    assert sorted(path.stem for path in FOLDER.glob("*.py")) == list(NOTEBOOKS)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=MARKS.get(name, ())) for name in NOTEBOOKS]
)
def test_a_notebook(name):
    variables = {
        "TORCH_TPU_FALLBACK": "error",
        "XLA_FLAGS": QUICK_COMPILES,
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": tpu_compiler.LIBTPU.parents[1],
    }
    assert (
        NOTEBOOKS[name] in run_command([sys.executable, FOLDER / f"{name}.py"], **variables).stdout
    )
