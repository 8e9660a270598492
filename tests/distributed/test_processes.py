"""Ranks under torchrun. Starting them is slow, so each test runs several checks."""

import pytest
import strategies
from ranks import on_processes

from support import run_python


def test_every_way_to_name_the_backend():
    run_python("""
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


def test_collectives():
    on_processes(3, "collectives")


@pytest.mark.slow
def test_four_ranks_save_a_checkpoint_that_two_or_the_cpu_resume(tmp_path):
    on_processes(4, "strategies:fsdp_[sw]*", "strategies:saving*", CHECKPOINT=tmp_path)
    on_processes(
        2, "strategies:resuming*", "strategies:fsdp", "strategies:fsdp_in*", CHECKPOINT=tmp_path
    )

    model = strategies.language_model()
    optimizer = strategies.new_optimizer(model)
    with pytest.warns(UserWarning, match="single process"):
        strategies.load(model, optimizer, tmp_path)
    for step in range(2, strategies.STEPS):
        optimizer.zero_grad()
        strategies.backward(model, *strategies.text_batch(step))
        optimizer.step()
    strategies.assert_has_final_weights(model)


@pytest.mark.slow
def test_eager_strategies():
    names = ["ddp*", "tensor_parallel*", "pipelines", "expert*"]
    on_processes(2, *(f"strategies:{name}" for name in names))


@pytest.mark.slow
def test_compiled_strategies():
    on_processes(2, "strategies:compiled*")


def test_faults():
    names = ["an_absent_rank", "a_rank_that_saves_alone", "shapes_in_detail", "a_dead_rank"]
    on_processes(2, *(f"faults:{name}" for name in names), TORCH_DISTRIBUTED_DEBUG="DETAIL")


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_result(tmp_path):
    on_processes(2, "faults:a_restart", options=["--max-restarts=1"], CHECKPOINT=tmp_path)
    assert (tmp_path / "resumed").exists()


def test_xla_cannot_be_had_between_processes_on_the_cpu_plugin():
    with pytest.raises(AssertionError, match="cannot connect several processes"):
        on_processes(2, "collectives:each_kind", TORCH_TPU_TRANSPORT="xla")
