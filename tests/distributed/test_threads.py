"""XLA's collectives, which a TPU uses: run by ranks that are threads, and compiled by libtpu."""

import re

import collectives
import faults
import pytest
import strategies
import torch
import torch.distributed as dist
import tpu_compiler
from ranks import checks_in, for_each, on_threads

COLLECTIVE = r"stablehlo\.(all_reduce|all_gather|reduce_scatter|all_to_all)"


def programs_among(replicas, folder):
    """Returns the distinct programs in `folder` whose groups have that many replicas each."""
    texts = {path: path.read_text() for path in sorted(folder.glob("*.mlir"))}
    found = {
        p: t for p, t in texts.items() if re.search(f"{COLLECTIVE}.*x{replicas}xi64>", t, re.S)
    }
    return list({text: path for path, text in found.items()}.values())


def assert_compile(topology, programs, device_ids):
    errors = tpu_compiler.compile_for(topology, programs, device_ids)
    assert {path: error for path, error in zip(programs, errors, strict=True) if error} == {}


@for_each(*checks_in(collectives))
def test_collectives(check):
    on_threads(4, check)


def poll_many_times():
    for _ in range(100):
        work = dist.all_reduce(x := torch.ones(2, device="tpu"), async_op=True)
        # `is_completed` keeps the GIL, and may be the call that launches the collective.
        while not work.is_completed():
            pass
        assert x.tolist() == [4, 4]


def test_a_rank_that_polls_lets_the_others_launch():
    on_threads(4, poll_many_times)


@pytest.mark.parametrize("ranks", [4, 16])
def test_four_kinds_of_collective_reach_xla(ranks, tmp_path):
    on_threads(ranks, collectives.check_each_kind, save_programs_in=tmp_path)
    programs = programs_among(ranks, tmp_path) + programs_among(2, tmp_path)
    assert len({re.search(COLLECTIVE, path.read_text())[1] for path in programs}) == 4
    assert len(programs_among(ranks, tmp_path)) == 5


@pytest.mark.needs_libtpu
def test_collectives_compile_for_one_host(tmp_path):
    on_threads(4, *checks_in(collectives), save_programs_in=tmp_path)
    for topology in ("v5e:2x2", "v6e:2x2"):
        assert_compile(topology, programs_among(4, tmp_path), range(4))
        # These two chips are not neighbours.
        assert_compile(topology, programs_among(2, tmp_path), [3, 0])
    assert_compile("v6e:2x2", programs_among(3, tmp_path), [1, 2, 3])


@pytest.mark.needs_libtpu
def test_collectives_compile_for_four_hosts(tmp_path):
    on_threads(16, collectives.check_each_kind, save_programs_in=tmp_path)
    assert_compile("v6e:4x4", programs_among(16, tmp_path), range(16))
    assert_compile("v6e:4x4", programs_among(2, tmp_path), [2, 13])


def test_every_rank_runs_the_same_text(tmp_path):
    on_threads(4, faults.check_ranks_with_other_histories, save_programs_in=tmp_path)
    (program,) = programs_among(4, tmp_path)
    assert program.read_text().startswith("func.func @main(%0: tensor<14xf32>)")


@for_each(*strategies.EAGER)
def test_strategies(check):
    on_threads(2, check)


@for_each(
    faults.check_an_absent_rank,
    faults.check_a_rank_that_saves_alone,
    faults.check_a_device_that_does_not_come,
)
def test_faults(check):
    on_threads(2, check)


def test_gloo_can_be_asked_for(tmp_path):
    check = collectives.check_each_kind
    on_threads(2, check, save_programs_in=tmp_path, TORCH_TPU_TRANSPORT="gloo")
    assert list(tmp_path.iterdir()) and not programs_among(2, tmp_path)
