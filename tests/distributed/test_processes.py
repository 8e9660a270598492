"""Ranks that are processes. The test of restarts uses torchrun, and the others use forks."""

from pathlib import Path

import collectives
import differences
import faults
import pytest
import ranks
import strategies
from ranks import checks_in, for_each, on_processes

from forking import fork_python
from support import run_ranks


def test_every_way_to_name_the_backend():
    fork_python("""
        import torch, torch.distributed as dist, torch_tpu
        for options in (
            {"backend": "tpu_dist"},
            {"backend": "cpu:gloo,tpu:tpu_dist"},
            {"device_id": torch.device("tpu:0")},
        ):
            dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1, **options)
            for device in ("tpu", "cpu"):
                dist.all_gather_single(out := torch.zeros(2, device=device), out + 3)
                assert out.tolist() == [3, 3]
            dist.barrier()
            dist.destroy_process_group()
    """)


@for_each(*checks_in(collectives))
def test_collectives(check):
    on_processes(3, check)


@for_each(*strategies.EAGER, strategies.check_fsdp_in_mixed_precision, *strategies.COMPILED)
def test_strategies(check):
    on_processes(2, check)


@for_each(strategies.check_fsdp_saves_memory, strategies.check_fsdp_with_tensor_parallelism)
def test_strategies_on_four_ranks(check):
    on_processes(4, check)


def test_four_ranks_save_a_checkpoint_that_two_or_the_cpu_resume(tmp_path):
    on_processes(4, strategies.check_saving_a_checkpoint, CHECKPOINT=tmp_path)
    on_processes(2, strategies.check_resuming_from_a_checkpoint, CHECKPOINT=tmp_path)

    model = strategies.language_model()
    optimizer = strategies.new_optimizer(model)
    with pytest.warns(UserWarning, match="single process"):
        strategies.load(model, optimizer, tmp_path)
    for step in range(2, strategies.STEPS):
        optimizer.zero_grad()
        strategies.backward(model, *strategies.text_batch(step))
        optimizer.step()
    strategies.assert_has_final_weights(model)


@for_each(
    faults.check_an_absent_rank,
    faults.check_a_rank_that_saves_alone,
    faults.check_shapes_in_detail,
    faults.check_a_dead_rank,
)
def test_faults(check):
    on_processes(2, check, TORCH_DISTRIBUTED_DEBUG="DETAIL")


def test_polling_timeouts_monitored_barriers_and_aborts():
    checks = faults.check_a_late_sender, faults.check_a_new_timeout
    on_processes(3, *checks, faults.check_a_monitored_barrier, faults.check_an_abort)


def test_asynchronous_calls_do_not_wait_for_the_other_ranks():
    on_processes(3, *differences.ASYNCHRONOUS)


def test_a_killed_run_resumes_to_the_same_result(tmp_path):
    script = [ranks.__file__, "faults:check_a_restart"]
    tests = Path(__file__).parents[1]
    run_ranks(2, "--max-restarts=1", *script, CHECKPOINT=tmp_path, PYTHONPATH=tests)
    assert (tmp_path / "resumed").exists()


def test_xla_cannot_be_had_between_processes_on_the_cpu_plugin():
    with pytest.raises(AssertionError, match="cannot connect several processes"):
        on_processes(2, collectives.check_each_kind, TORCH_TPU_TRANSPORT="xla")
