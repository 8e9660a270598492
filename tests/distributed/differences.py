"""Ranks that make matching calls, but differ in what they do around them. Needs three ranks."""

import copy
import io

import torch
import torch.distributed as dist
from collectives import assert_equal, data, of_all, own, poll
from ranks import tell, wait_to_hear
from strategies import seeded, whole
from torch import nn
from torch.distributed import get_rank, get_world_size
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from torch_tpu import _C

STEPS = 4


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.optional, self.last = (nn.Linear(6, 6) for _ in range(3))

    def forward(self, x, activation=torch.tanh, skips_a_layer=False):
        x = activation(self.first(x.to(self.first.weight.device)))
        return self.last(x if skips_a_layer else self.optional(x)).square().mean()


def batch(rank, step, length=4):
    return torch.randn(length, 6, generator=torch.Generator().manual_seed(100 * step + rank))


def usual_loss(model, rank, step):
    return model(batch(rank, step))


def fsdp(model):
    for module in (model.first, model.last, model):
        fully_shard(module)
    return model


def train(model, loss_at, steps, after_step=lambda loss, step: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        loss = loss_at(step)
        loss.backward()
        optimizer.step()
        after_step(loss, step)


def assert_as_on_the_cpu(model, loss_of, steps):
    """The CPU takes the mean of all ranks' losses."""
    reference, size = seeded(Network), get_world_size()

    def mean_loss(step):
        return sum(loss_of(reference, rank, step) for rank in range(size)) / size

    train(reference, mean_loss, steps)
    torch.testing.assert_close(whole(model.state_dict()), reference.state_dict())


def assert_trains(wrap, loss_of=usual_loss, after_step=lambda model, loss, step: None):
    model = seeded(Network).tpu()
    wrapped = wrap(model)
    train(
        wrapped,
        lambda step: loss_of(wrapped, get_rank(), step),
        STEPS,
        lambda loss, step: after_step(model, loss, step),
    )
    assert_as_on_the_cpu(model, loss_of, STEPS)


def check_rank_0_alone_logs():
    def log_afterwards(model, loss, step):
        assert get_rank() != 0 or loss.item() > 0

    def log_before_backward(model, rank, step):
        loss = usual_loss(model, rank, step)
        assert rank != 0 or loss.item() > 0
        return loss

    for wrap in (DDP, fsdp):
        assert_trains(wrap, after_step=log_afterwards)
        assert_trains(wrap, log_before_backward)


def check_rank_0_alone_evaluates_and_saves():
    @torch.no_grad()
    def evaluate_or_save(model, loss, step):
        if get_rank() == 0 and step == 1:
            x = batch(0, step, length=7)
            torch.testing.assert_close(model(x).cpu(), copy.deepcopy(model).cpu()(x))
        if get_rank() == 0 and step == 2:
            torch.save(model.state_dict(), io.BytesIO())

    assert_trains(DDP, after_step=evaluate_or_save)


def check_different_lengths():
    def loss_of(model, rank, step):
        return model(batch(rank, step, length=3 + rank * step))

    for wrap in (DDP, fsdp):
        assert_trains(wrap, loss_of)


def check_different_branches():
    def loss_of(model, rank, step):
        return model(batch(rank, step), torch.sin if rank == step else torch.tanh)

    for wrap in (DDP, fsdp):
        assert_trains(wrap, loss_of)


def check_unused_parameters():
    def loss_of(model, rank, step):
        return model(batch(rank, step), skips_a_layer=step in (rank, 3))

    assert_trains(lambda model: DDP(model, find_unused_parameters=True), loss_of)


def check_uneven_inputs_under_join():
    def loss_of(model, rank, step):
        return usual_loss(model, rank, step) if step <= rank else 0

    model, rank = seeded(Network).tpu(), get_rank()
    wrapped = DDP(model)
    with wrapped.join():
        train(wrapped, lambda step: loss_of(wrapped, rank, step), rank + 1)
    assert_as_on_the_cpu(model, loss_of, get_world_size())


def check_a_cold_cache_among_warm_ones():
    def forget(model, loss, step):
        if step - 1 == get_rank():
            torch.tpu.synchronize()
            _C.forget_executables()

    assert_trains(DDP, after_step=forget)


def check_a_rank_that_waits_on_the_host_for_a_reader():
    """The waiting rank has only recorded its collective, and never calls the device meanwhile."""
    for waiter, is_async in ((0, False), (1, True)):
        reader, topic = 1 - waiter, f"rank {waiter} may go on"
        work = dist.all_reduce(x := own(), async_op=is_async)
        if get_rank() != reader:
            wait_to_hear(topic)
        if is_async:
            work.wait()
        assert_equal(x, sum(of_all()))
        if get_rank() == reader:
            tell(topic)


def check_groups_with_the_same_members_in_opposite_orders():
    """The shapes are equal, so the ranks' programs are equal although their calls differ."""
    groups = {1: dist.new_group(), 10: dist.new_group()}
    factors = sorted(groups, reverse=get_rank() == 1)
    results = {factor: (data(get_rank()) * factor).tpu() for factor in factors}
    works = [dist.all_reduce(results[key], group=groups[key], async_op=True) for key in factors]
    for work in works:
        work.wait()
    assert_equal(results, {factor: sum(of_all()) * factor for factor in factors})


def check_a_cycle_of_groups():
    """Each rank first enters the group with its next rank, which is entering another group."""
    rank, size = get_rank(), get_world_size()
    pairs = [[first, (first + 1) % size] for first in range(size)]
    groups = [dist.new_group(pair) for pair in pairs]
    for keeps_works in (True, False):
        results = {index: own() for index in (rank, rank - 1)}
        works = [dist.all_reduce(x, group=groups[i], async_op=True) for i, x in results.items()]
        if keeps_works:
            for work in works:
                work.wait()
        else:
            del works
            torch.tpu.synchronize()
        for index, x in results.items():
            assert_equal(x, sum(map(data, pairs[index])))


def check_dropped_works_end_by_a_synchronization():
    group = dist.new_group()
    for synchronize in (torch.tpu.synchronize, dist.barrier):
        dist.all_reduce(x := own(), group=group, async_op=True)
        synchronize()
        assert_equal(x, sum(of_all()))


def check_all_to_all_in_opposite_orders():
    rank, size = get_rank(), get_world_size()
    groups = {1: dist.new_group(), 10: dist.new_group()}
    results = {factor: own(size, 2) for factor in sorted(groups, reverse=rank == 1)}
    works = [
        dist.all_to_all_single(x, own(size, 2) * factor, group=groups[factor], async_op=True)
        for factor, x in results.items()
    ]
    for work in works:
        work.wait()
    column = torch.stack(of_all(size, 2))[:, rank]
    assert_equal(results, {factor: column * factor for factor in groups})


def check_calls_return_before_the_peers_come():
    rank = get_rank()
    if rank != 0:
        wait_to_hear("rank 0 has made its calls")
    works = [dist.all_reduce(total := own(), async_op=True)]
    if rank < 2:
        works += [dist.isend(own(5), 1 - rank), dist.irecv(received := own(5), 1 - rank)]
    works.append(dist.barrier(async_op=True))
    if rank == 0:
        assert not works[-1].is_completed()
        # Gloo's send is complete once it has left.
        assert not works[0].is_completed() and not works[2].is_completed()
        assert_equal(own() + 1, data(0) + 1)
        tell("rank 0 has made its calls")
    for work in works:
        poll(work)
    assert_equal(total, sum(of_all()))
    if rank < 2:
        assert_equal(received, data(1 - rank, 5))


def check_all_ranks_send_first():
    rank, size = get_rank(), get_world_size()
    before, after = (rank - 1) % size, (rank + 1) % size
    sends = [dist.isend(own() + tag, after, tag=tag) for tag in range(2)]
    for tag in (1, 0):
        dist.recv(x := own(), before, tag=tag)
        assert_equal(x, data(before) + tag)
    for work in sends:
        work.wait()


ASYNCHRONOUS = [
    check_a_rank_that_waits_on_the_host_for_a_reader,
    check_groups_with_the_same_members_in_opposite_orders,
    check_a_cycle_of_groups,
    check_dropped_works_end_by_a_synchronization,
    check_all_to_all_in_opposite_orders,
    check_calls_return_before_the_peers_come,
    check_all_ranks_send_first,
]
