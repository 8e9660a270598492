"""XLA's collectives between ranks that are processes, as on a TPU. See gloo_plugin.py."""

import atexit
import os
import re
import subprocess
from functools import partial
from pathlib import Path

import collectives
import differences
import failures
import faults
import fusion
import pytest
import random_jobs
import strategies
from ranks import checks_in, for_each, join_as_process, run_as_process

from forking import fork_ranks
from torch_tpu import _C


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    library = tmp_path_factory.mktemp("loader") / "loader.so"
    source = Path(__file__).with_name("loader.cc")
    subprocess.run(["c++", "-shared", "-fPIC", source, "-o", library], check=True)
    return library


@pytest.fixture
def on_plugins(loader, tmp_path_factory):
    """Gives a function that calls `function(plugin, *arguments)` on each of `count` ranks."""

    def run(count, function, *arguments):
        from jaxlib import _jax

        # jaxlib aborts a rank that loses the coordinator, so the coordinator outlives all ranks.
        address = f"unix:{tmp_path_factory.mktemp('xla')}/socket"
        # It is not to report the ranks that have ended, since the device has to find that out.
        coordinator = _jax.get_distributed_runtime_service(address, count, heartbeat_timeout=3600)
        try:
            return fork_ranks(
                count, be_rank, loader, address, function, arguments, JAX_PLATFORMS="cpu"
            )
        finally:
            coordinator.shutdown()

    return run


def be_rank(loader, coordinator, function, arguments):
    from gloo_plugin import Plugin

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    plugin = Plugin(coordinator, size - 1 - rank, size)
    plugin.install(loader)
    function(plugin, *arguments)


def run_checks(plugin, *checks):
    run_as_process(checks)
    assert plugin.launches, "no collective has reached XLA"


def save_programs_of(plugin, folder, *checks):
    def start_saving():
        _C.save_programs_in(str(folder))

    run_checks(plugin, start_saving, *checks)


def run_out_of_memory(plugin, moment, only_collectives):
    def is_chosen(executable):
        return bool(executable.groups) or not only_collectives

    fail = partial(setattr, plugin, moment, is_chosen)
    run_checks(plugin, partial(failures.a_rank_runs_out_of_memory, fail))


def die_after_the_vote(plugin):
    die = partial(setattr, plugin, "fails_at_launch", lambda executable: os._exit(0))
    run_checks(plugin, partial(failures.a_rank_dies_after_the_vote, die))


def end_without_destroying(plugin, last_words, has_exit_handlers):
    join_as_process()
    last_words()
    if not has_exit_handlers:
        atexit._clear()


def launch_with_wrong_ids(plugin):
    groups = [tuple(plugin.devices)]
    plugin.check_launch(groups, 7, checksum=1)
    with pytest.raises(ValueError, match="launch id 0"):
        plugin.check_launch(groups, 0, checksum=1)
    with pytest.raises(ValueError, match=r"launch ids .* differ"):
        plugin.check_launch(groups, 1 + plugin.device.id, checksum=1)
    with pytest.raises(ValueError, match="programs differ"):
        plugin.check_launch(groups, 7, checksum=plugin.device.id)


def test_the_plugin_refuses_wrong_launch_ids(on_plugins):
    on_plugins(2, launch_with_wrong_ids)


def test_each_kind_of_collective_and_subgroups(on_plugins, tmp_path):
    checks = collectives.check_each_kind, collectives.check_subgroups
    on_plugins(4, save_programs_of, tmp_path, *checks)
    # The program of two ranks has all four replicas. Three ranks do not divide the slice.
    texts = "".join(path.read_text() for path in tmp_path.glob("*.mlir"))
    assert "tensor<2x2xi64>" in texts and "tensor<1x3xi64>" in texts
    assert "tensor<1x2xi64>" not in texts


def test_ranks_that_agree_run_fused_steps(on_plugins):
    checks = strategies.check_ddp, *fusion.EAGER, fusion.check_explain_tells_where_ranks_disagree
    on_plugins(2, run_checks, *checks)


def test_ranks_that_differ_mismatch_and_at_last_die(on_plugins):
    checks = *checks_in(differences), *checks_in(failures)
    random_job = partial(random_jobs.run_jobs, seeds=[1], rounds=3)
    on_plugins(3, run_checks, *checks, random_job, partial(failures.a_rank_dies, 2))


@pytest.mark.whole_lane
@for_each(*(check for check in checks_in(fusion) if check not in fusion.EAGER))
def test_fusion(on_plugins, check):
    on_plugins(2, run_checks, check)


@pytest.mark.whole_lane
@pytest.mark.parametrize(("count", "seeds"), [(3, [2, 3]), (4, [4, 5]), (4, [6, 7])])
def test_random_jobs(on_plugins, count, seeds):
    on_plugins(count, run_checks, partial(random_jobs.run_jobs, seeds, rounds=8))


@pytest.mark.whole_lane
@pytest.mark.parametrize("count", [3, 4])
def test_all_collectives(on_plugins, count):
    on_plugins(count, run_checks, *checks_in(collectives))


@pytest.mark.whole_lane
@for_each(*strategies.EAGER, strategies.check_fsdp_in_mixed_precision, *strategies.COMPILED)
def test_strategies(on_plugins, check):
    on_plugins(2, run_checks, check)


@pytest.mark.whole_lane
def test_fsdp_with_tensor_parallelism(on_plugins):
    checks = strategies.check_fsdp_with_tensor_parallelism, fusion.fsdp_with_tensor_parallelism
    on_plugins(4, run_checks, *checks)


@pytest.mark.whole_lane
def test_the_others_name_rank_0_if_it_dies(on_plugins):
    on_plugins(3, run_checks, partial(failures.a_rank_dies, 0))


@pytest.mark.whole_lane
def test_the_others_name_the_exception_that_ends_a_rank(on_plugins):
    on_plugins(3, run_checks, failures.a_rank_ends_with_a_bad_index)


@pytest.mark.whole_lane
@pytest.mark.parametrize("moment", ["fails_at_launch", "fails_on_device"])
@pytest.mark.parametrize("only_collectives", [True, False])
def test_the_others_name_a_rank_that_runs_out_of_memory(on_plugins, moment, only_collectives):
    on_plugins(2, run_out_of_memory, moment, only_collectives)


@pytest.mark.whole_lane
def test_the_others_name_a_rank_that_dies_after_the_vote(on_plugins):
    on_plugins(2, die_after_the_vote)


@pytest.mark.whole_lane
def test_the_others_name_a_bad_index_in_a_step(on_plugins):
    on_plugins(2, run_checks, failures.a_step_of_ddp_meets_a_bad_index)


@pytest.mark.whole_lane
def test_timeouts_and_aborts(on_plugins):
    checks = faults.check_a_new_timeout, faults.check_a_monitored_barrier, faults.check_an_abort
    on_plugins(3, run_checks, faults.check_an_absent_rank, *checks)


def assert_no_complaints(ranks):
    """An error in an exit handler does not change the exit status."""
    assert [rank.stderr for rank in ranks if re.search("Traceback|torch_tpu:", rank.stderr)] == []


LAST_WORDS = [
    failures.only_rank_1_reads_the_last_collective,
    failures.nobody_reads_the_last_collective,
    failures.a_subgroup_goes_on_after_rank_0,
]


@pytest.mark.whole_lane
@for_each(*LAST_WORDS)
def test_destroying_the_group(on_plugins, check):
    assert_no_complaints(on_plugins(3, run_checks, check))


@pytest.mark.whole_lane
@pytest.mark.parametrize("has_exit_handlers", [True, False], ids=["torchrun", "spawn"])
@for_each(*LAST_WORDS)
def test_exiting(on_plugins, check, has_exit_handlers):
    assert_no_complaints(on_plugins(3, end_without_destroying, check, has_exit_handlers))
