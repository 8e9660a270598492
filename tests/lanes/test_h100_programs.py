"""The collectives and the examples' steps, compiled for an H100, which is a GPU and not a TPU."""

import re
from contextlib import contextmanager

import collectives
import demo
import lora
import pytest
import torch
import tpu_compiler
from ranks import on_threads
from test_examples import SHORT_RUNS, run, run_briefly, save_decoder, short_flags, text  # noqa: F401

from torch_tpu import _C

GROUPS = re.compile(r"replica_groups = dense<(.*?)>")
OBSTACLE = tpu_compiler.h100_obstacle()
pytestmark = [pytest.mark.whole_lane, pytest.mark.skipif(bool(OBSTACLE), reason=str(OBSTACLE))]


def assert_compile(programs, device_ids=()):
    errors = tpu_compiler.compile_for("h100", programs, device_ids)
    assert errors
    assert {path: error for path, error in zip(programs, errors, strict=True) if error} == {}


def programs_with(replicas, folder):
    """Returns the programs in `folder` whose groups have that many replicas in all."""
    found = {path: GROUPS.search(path.read_text()) for path in sorted(folder.glob("*.mlir"))}
    return [
        path for path, groups in found.items() if groups and groups[1].count(",") == replicas - 1
    ]


def test_collectives_compile(tmp_path):
    checks = collectives.check_each_kind, collectives.check_subgroups
    on_threads(4, *checks, save_programs_in=tmp_path)
    for replicas in (2, 3, 4):
        assert_compile(programs_with(replicas, tmp_path), range(replicas))


@contextmanager
def saving_programs_in(folder):
    folder.mkdir()
    torch.tpu.synchronize()
    _C.forget_executables()
    _C.save_programs_in(str(folder))
    try:
        yield
        torch.tpu.synchronize()
    finally:
        _C.save_programs_in(None)


@pytest.mark.parametrize("name", SHORT_RUNS)
def test_an_example_compiles(name, short_flags, tmp_path):  # noqa: F811
    with saving_programs_in(tmp_path / "programs"):
        run_briefly(name, f"{short_flags} --steps 1 --batch-size 8")
    assert_compile(sorted((tmp_path / "programs").glob("*.mlir")))


@pytest.mark.parametrize(
    ("example", "flags"),
    [(demo, "--length 12 --new-tokens 2"), (lora, "--batch-size 1 --checkpoint {folder}/run")],
    ids=["demo", "lora"],
)
def test_fine_tuning_compiles(example, flags, text, tmp_path, fresh_accelerate):  # noqa: F811
    save_decoder(tmp_path, "llama")
    with saving_programs_in(tmp_path / "programs"):
        run(example, f"--model {tmp_path} --text {text} --steps 1 {flags.format(folder=tmp_path)}")
    assert_compile(sorted((tmp_path / "programs").glob("*.mlir")))
