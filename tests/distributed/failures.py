"""Ranks that fail, mismatch or leave, on the XLA transport. Needs three ranks.

The `check_*` functions leave the job usable. Each of the others has to be the last of its job.
"""

import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from collectives import assert_equal, data, of_all, own
from differences import Network, train, usual_loss
from ranks import tell, wait_to_hear
from strategies import VOCAB, backward, language_model, new_optimizer, seeded
from torch.distributed import get_rank
from torch.nn.parallel import DistributedDataParallel

from support import hidden
from torch_tpu import _distributed


def reduced(x, group=None):
    dist.all_reduce(x, group=group)
    return x


def assert_the_group_works():
    assert_equal(reduced(own()), sum(of_all()))


def assert_mismatch(call, usual_call, *words):
    """Rank 1 makes `call`. The message has to hold all `words`."""
    with pytest.raises(dist.DistBackendError, match=r"disagree: rank 0 .* but rank 1") as raised:
        (call if get_rank() == 1 else usual_call)(x := own(2, 3))
        x.cpu()
        torch.tpu.synchronize()
    assert [word for word in words if word not in str(raised.value)] == [], raised.value
    assert_the_group_works()


def check_mismatches_name_the_ops_the_shapes_and_the_ranks():
    assert_mismatch(lambda x: reduced(own(4, 5)), reduced, "all_reduce", "[2, 3]", "[4, 5]")
    assert_mismatch(lambda x: dist.broadcast(x, 0), reduced, "all_reduce", "broadcast", "[2, 3]")
    assert_mismatch(lambda x: reduced(x.int()), reduced, "all_reduce")
    assert_mismatch(lambda x: reduced(x.cpu()), reduced, "all_reduce")
    assert_mismatch(lambda x: dist.all_reduce(x, dist.ReduceOp.MAX), reduced, "all_reduce")
    assert_mismatch(lambda x: dist.broadcast(x, 1), lambda x: dist.broadcast(x, 0), "broadcast")
    assert_mismatch(lambda x: dist.barrier(), reduced, "all_reduce", "barrier")


def check_a_bad_index_that_the_device_finds():
    table, is_culprit = own(4, 3), get_rank() == 1
    total = reduced(table[hidden([7 if is_culprit else 2])]) + 1
    error, prefix = (IndexError, "") if is_culprit else (dist.DistBackendError, "rank 1 .*")
    with pytest.raises(error, match=f"{prefix}7 is out of bounds"):
        total.cpu()
    assert_the_group_works()


def a_step_of_ddp_meets_a_bad_index():
    model = DistributedDataParallel(language_model().tpu())
    optimizer, is_culprit = new_optimizer(model), get_rank() == 1

    def step(first_id):
        optimizer.zero_grad()
        loss = backward(model, hidden([[first_id, 1]]), torch.tensor([[2, 3]]).tpu())
        optimizer.step()
        loss.item()
        torch.tpu.synchronize()

    for _ in range(2):
        step(0)
    error, prefix = (IndexError, "") if is_culprit else (dist.DistBackendError, "rank 1 .*")
    with pytest.raises(error, match=f"{prefix}{VOCAB} is out of"):
        step(VOCAB if is_culprit else 0)


def a_rank_dies_after_the_vote(die_at_the_next_launch):
    """The other devices are already waiting in the program, so only the timeout ends the wait."""
    assert_the_group_works()
    dist.barrier()
    dist.group.WORLD.set_timeout(timedelta(seconds=5))
    if get_rank() == 1:
        die_at_the_next_launch()
    with pytest.raises(dist.DistBackendError, match=r"all_reduce.* rank 1 has died"):
        assert_the_group_works()


def a_rank_dies(culprit):
    model = DistributedDataParallel(seeded(Network).tpu())

    def loss_at(step):
        if step == 3 and get_rank() == culprit:
            os._exit(0)
        return usual_loss(model, get_rank(), step)

    with pytest.raises(dist.DistBackendError, match=f"rank {culprit} has died"):
        train(model, loss_at, 5, lambda loss, step: loss.item())


def a_rank_ends_with_a_bad_index():
    """The rank ends as under `mp.spawn`, which turns an exception into an exit status."""
    assert_the_group_works()
    if get_rank() == 1:
        try:
            own(4, 3)[torch.tensor([7])].cpu()
        except IndexError:
            try:
                sys.exit(1)
            except SystemExit:
                _distributed.leave_jobs()
                # Any other status would make the test stop the other ranks.
                os._exit(0)
    # Rank 2 comes so late that rank 0 has left too, and still has to learn the first cause.
    if get_rank() == 2:
        wait_to_hear("rank 0 has left")
    with pytest.raises(dist.DistBackendError, match=r"rank 1 .*IndexError.*7 is out of bounds"):
        reduced(own()).cpu()
    if get_rank() == 0:
        dist.group.WORLD.shutdown()
        tell("rank 0 has left")


def a_rank_runs_out_of_memory(fail_from_now_on):
    assert_equal(reduced(own() * 2) + 1, sum(of_all()) * 2 + 1)
    if get_rank() == 1:
        fail_from_now_on()
        expected = pytest.raises(torch.OutOfMemoryError)
    else:
        expected = pytest.raises(dist.DistBackendError, match=r"(?si)rank 1 .*out of memory")
    with expected:
        (reduced(own() * 2) + 1).cpu()
    # The others must not learn of the failure only from this rank's end.
    tell(f"rank {get_rank()} has raised")
    for rank in range(dist.get_world_size()):
        wait_to_hear(f"rank {rank} has raised")


def only_rank_1_reads_the_last_collective():
    assert_the_group_works()
    total = reduced(own())
    if get_rank() == 1:
        assert_equal(total, sum(of_all()))


def nobody_reads_the_last_collective():
    assert_the_group_works()
    reduced(own())
    dist.all_reduce(own(), async_op=True)


def a_subgroup_goes_on_after_rank_0():
    group = dist.new_group([1, 2])
    assert_the_group_works()
    if get_rank() == 0:
        return
    with pytest.raises(dist.DistBackendError, match=r"rank 0 has (ended|destroyed)"):
        reduced(own()).cpu()
    for factor in range(3):
        assert_equal(reduced(own() * factor, group), (data(1) + data(2)) * factor)
