"""XLA's collectives, which a TPU uses: run by ranks that are threads, and compiled by libtpu."""

import re

import pytest
import tpu_compiler
from ranks import on_threads

COLLECTIVE = r"stablehlo\.(all_reduce|all_gather|reduce_scatter|all_to_all|collective_permute)"


def programs_among(replicas, folder):
    """Those whose collective has that many replicas."""
    texts = {path: path.read_text() for path in sorted(folder.glob("*.mlir"))}
    found = {
        p: t for p, t in texts.items() if re.search(f"{COLLECTIVE}.*<1x{replicas}xi64>", t, re.S)
    }
    return list({text: path for path, text in found.items()}.values())


def assert_compile(topology, programs, device_ids):
    if obstacle := tpu_compiler.obstacle():
        pytest.skip(obstacle)
    errors = tpu_compiler.compile_for(topology, programs, device_ids)
    assert {path: error for path, error in zip(programs, errors, strict=True) if error} == {}


def test_collectives_run_and_compile_for_one_host(tmp_path):
    on_threads(4, "collectives", SAVE_PROGRAMS_IN=tmp_path)
    kinds = {
        re.search(COLLECTIVE, p.read_text())[1] for n in (2, 4) for p in programs_among(n, tmp_path)
    }
    assert len(kinds) == 5
    for topology in ("v5e:2x2", "v6e:2x2"):
        assert_compile(topology, programs_among(4, tmp_path), range(4))
        # Two chips that are not neighbours.
        assert_compile(topology, programs_among(2, tmp_path), [3, 0])
    assert_compile("v6e:2x2", programs_among(3, tmp_path), [1, 2, 3])


def test_collectives_run_and_compile_for_four_hosts(tmp_path):
    on_threads(16, "collectives:each_kind", SAVE_PROGRAMS_IN=tmp_path)
    assert len(programs_among(16, tmp_path)) == 5
    assert_compile("v6e:4x4", programs_among(16, tmp_path), range(16))
    assert_compile("v6e:4x4", programs_among(2, tmp_path), [2, 13])


def test_every_rank_runs_the_same_text(tmp_path):
    on_threads(4, "faults:ranks_with_other_histories", SAVE_PROGRAMS_IN=tmp_path)
    (program,) = programs_among(4, tmp_path)
    assert program.read_text().startswith("func.func @main(%0: tensor<14xf32>)")


def test_strategies():
    names = ["ddp*", "tensor_parallel*", "fsdp", "pipelines", "expert*"]
    on_threads(2, *(f"strategies:{name}" for name in names))


def test_faults():
    names = ["an_absent_rank", "a_rank_that_saves_alone", "a_device_that_does_not_come"]
    on_threads(2, *(f"faults:{name}" for name in names))


def test_gloo_can_be_asked_for(tmp_path):
    on_threads(2, "collectives:each_kind", TORCH_TPU_TRANSPORT="gloo", SAVE_PROGRAMS_IN=tmp_path)
    assert not programs_among(2, tmp_path)
