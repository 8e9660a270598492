"""Every collective. Each rank can work out all ranks' data, and so the right result."""

import functools
import operator
import random
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp, get_rank, get_world_size

REDUCTIONS = {
    ReduceOp.SUM: operator.add,
    ReduceOp.PRODUCT: operator.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
}
BITWISE = {ReduceOp.BAND: operator.and_, ReduceOp.BOR: operator.or_, ReduceOp.BXOR: operator.xor}
DTYPES = [
    "float32",
    "bfloat16",
    "float16",
    "float64",
    "int64",
    "int32",
    "uint8",
    "bool",
    "complex64",
]


def data(rank, *shape, dtype=torch.float32):
    """Returns small integers, whose sum is the same in any order."""
    generator = torch.Generator().manual_seed(rank)
    real, imag = torch.randint(0, 4, (2, *(shape or (2, 3))), generator=generator)
    return (real + 1j * imag if dtype.is_complex else real).to(dtype)


def of_all(*shape, **options):
    return [data(rank, *shape, **options) for rank in range(get_world_size())]


def own(*shape, **options):
    return data(get_rank(), *shape, **options).tpu()


def blank(like):
    return torch.empty_like(like, device="tpu")


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False, equal_nan=True)


def assert_each_kind_works(dtype):
    rank, size = get_rank(), get_world_size()
    everyone = of_all(size, 3, dtype=dtype)
    total = functools.reduce(operator.add, everyone)
    dist.all_reduce(x := everyone[rank].tpu())
    assert_equal(x, total)
    dist.broadcast(x := everyone[rank].tpu(), 1)
    assert_equal(x, everyone[1])
    dist.all_gather_single(x := blank(torch.cat(everyone)), everyone[rank].tpu())
    assert_equal(x, torch.cat(everyone))
    dist.reduce_scatter_single(x := blank(total[:1]), everyone[rank].tpu())
    assert_equal(x[0], total[rank])
    dist.all_to_all_single(x := blank(total), everyone[rank].tpu())
    assert_equal(x, torch.stack(everyone)[:, rank])
    if rank == 1:
        dist.send(everyone[rank].tpu(), 0)
    if rank == 0:
        dist.recv(x := blank(total), 1)
        assert_equal(x, everyone[1])


def check_each_kind():
    assert_each_kind_works(torch.float32)


def check_dtypes():
    for name in DTYPES:
        assert_each_kind_works(getattr(torch, name))


def check_reductions():
    rank, size = get_rank(), get_world_size()
    for dtype, table in [(torch.float32, REDUCTIONS), (torch.int64, REDUCTIONS | BITWISE)]:
        everyone = of_all(size, 3, dtype=dtype)
        for op, combine in table.items():
            expected = functools.reduce(combine, everyone)
            dist.all_reduce(x := everyone[rank].tpu(), op)
            assert_equal(x, expected)
            dist.reduce(x := everyone[rank].tpu(), 1, op)
            assert_equal(x, expected if rank == 1 else everyone[rank])
            dist.reduce_scatter(x := blank(expected[0]), list(everyone[rank].tpu()), op)
            assert_equal(x, expected[rank])


def check_scaled_sums():
    total = sum(of_all())
    dist.all_reduce(x := own(), ReduceOp.AVG)
    assert_equal(x, total / get_world_size())
    for factor in (0.5, torch.tensor([0.5], device="tpu")):
        dist.all_reduce(x := own(), dist._make_nccl_premul_sum(factor))
        assert_equal(x, total / 2)


def check_a_broadcast_keeps_every_bit():
    odd = torch.tensor([-0.0, torch.nan, -torch.inf, 1e-42])
    dist.broadcast(x := odd.tpu() if get_rank() == 0 else blank(odd), 0)
    assert_equal(x.cpu().view(torch.int32), odd.view(torch.int32))


def check_views_scalars_and_empty_tensors():
    base, expected = own(4, 5), data(get_rank(), 4, 5)
    dist.all_reduce(base.t()[1:3])
    expected[:, 1:3] = sum(of_all(4, 5))[:, 1:3]
    assert_equal(base, expected)
    dist.all_reduce(x := torch.tensor(get_rank(), device="tpu"))
    assert x.item() == sum(range(get_world_size()))
    dist.all_gather_single(x := own(0, 3), own(0, 3))
    assert x.shape == (0, 3)
    weight = own().requires_grad_()
    dist.broadcast(weight, 0)
    assert weight.is_leaf
    assert_equal(weight, data(0))


def check_lists():
    rank, size = get_rank(), get_world_size()
    uneven = [data(other, other, 2) for other in range(size)]
    dist.all_gather(parts := [blank(x) for x in uneven], uneven[rank].tpu())
    assert_equal(parts, uneven)
    dist.reduce_scatter(x := blank(uneven[rank]), [x.tpu() for x in uneven])
    assert_equal(x, uneven[rank] * size)
    parts = [blank(x) for x in of_all()] if rank == 1 else None
    dist.gather(own(), parts, 1)
    assert_equal(parts, of_all() if rank == 1 else None)
    dist.scatter(x := own().zero_(), parts, 1)
    assert_equal(x, data(rank))


def check_uneven_all_to_all():
    rank, size = get_rank(), get_world_size()

    def message(sender, receiver):
        return data(sender * size + receiver, sender * (receiver + 1) % 6, 3)

    sent = [message(rank, other).tpu() for other in range(size)]
    expected = [message(other, rank) for other in range(size)]
    x = blank(torch.cat(expected))
    dist.all_to_all_single(x, torch.cat(sent), [*map(len, expected)], [*map(len, sent)])
    assert_equal(x, torch.cat(expected))
    dist.all_to_all(parts := [blank(x) for x in expected], sent)
    assert_equal(parts, expected)


def check_coalesced_forms():
    rank, size = get_rank(), get_world_size()
    shapes = [(size, 2), (size, 5)]
    with dist._coalescing_manager():
        sums = [own(*shape) for shape in shapes]
        for x in sums:
            dist.all_reduce(x)
    assert_equal(sums, [sum(of_all(*shape)) for shape in shapes])
    with dist._coalescing_manager():
        rows = [blank(x[:1]) for x in sums]
        for row, shape in zip(rows, shapes, strict=True):
            dist.reduce_scatter_single(row, own(*shape))
    assert_equal(rows, [x[rank : rank + 1] for x in sums])
    with dist._coalescing_manager():
        wholes = [blank(x) for x in sums]
        for whole, row in zip(wholes, rows, strict=True):
            dist.all_gather_single(whole, row)
    assert_equal(wholes, sums)
    lists = [[blank(x) for x in sums] for _ in range(size)]
    dist.group.WORLD.allgather_coalesced(lists, [own(*shape) for shape in shapes]).wait()
    assert_equal(lists, [[data(other, *shape) for shape in shapes] for other in range(size)])


def check_a_ring_in_one_batch():
    rank, size = get_rank(), get_world_size()
    before, after = (rank - 1) % size, (rank + 1) % size
    from_before, from_after = own(), own(5)
    batch = [
        dist.P2POp(dist.isend, own(), after),
        dist.P2POp(dist.irecv, from_after, after),
        dist.P2POp(dist.irecv, from_before, before),
        dist.P2POp(dist.isend, own(5), before),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert_equal([from_before, from_after], [data(before), data(after, 5)])


def check_objects():
    rank, size = get_rank(), get_world_size()
    dist.all_gather_object(found := [None] * size, {"rank": "x" * rank})
    assert found == [{"rank": "x" * other} for other in range(size)]
    dist.broadcast_object_list(found := [rank, "a"], 1)
    assert found == [1, "a"]
    dist.scatter_object_list(found := [None], list(range(10, 10 + size)), 0)
    assert found == [10 + rank]
    dist.gather_object(rank, found := [None] * size if rank == 0 else None, 0)
    assert found == (list(range(size)) if rank == 0 else None)


def check_cpu_tensors():
    mine = data(get_rank())
    dist.reduce(mine, 0)
    assert_equal(mine, sum(of_all()) if get_rank() == 0 else data(get_rank()))


def check_subgroups():
    rank, size = get_rank(), get_world_size()
    for members in (range(0, size, 2), range(1, size), [size - 1]):
        group = dist.new_group(list(members))
        if rank in members:
            dist.all_reduce(x := own(), group=group)
            assert_equal(x, sum(map(data, members)))
            dist.broadcast(x := own(), members[-1], group)
            assert_equal(x, data(members[-1]))


def fill_in_parts(vector, source, seed):
    """Covers the vector as DDP does a bucket, but some seeds skip, overlap or read parts."""
    draw = random.Random(seed)
    starts = [0, 6, 12, 18]
    draw.shuffle(starts)
    for start in starts:
        part = vector[start : start + 6].view(2, 3)
        part = draw.choice([part, part.view(3, 2).t()])
        kind = draw.choice(["product", "copy", "divided", "zero"] * 3 + ["skip", "add", "overlap"])
        if kind in ("product", "overlap"):
            torch.mul(source, start + 1, out=part)
        if kind in ("copy", "divided"):
            part.copy_(source + start)
        if kind == "divided":
            part.div_(2)
        if kind == "zero":
            part.zero_()
        if kind == "add":
            part.add_(source)
        if kind == "overlap":
            vector[4:10].copy_(vector[12:18])


def check_a_vector_that_a_backward_pass_fills_in_parts():
    def run(device, seed):
        vector = torch.arange(24, dtype=torch.bfloat16).to(device)
        leaf = torch.ones(2, 3, dtype=torch.bfloat16).to(device).requires_grad_()

        def fill_and_reduce(gradient):
            fill_in_parts(vector, gradient, seed)
            dist.all_reduce(vector, dist.ReduceOp.MAX)

        leaf.register_hook(fill_and_reduce)
        factors = torch.arange(6).view(2, 3) + get_rank()
        (leaf * factors.to(device)).sum().backward()
        return vector.cpu()

    for seed in range(10):
        assert_equal(run("tpu", seed).tpu(), run("cpu", seed))


def poll(work):
    while not work.is_completed():
        time.sleep(0.001)


def check_async_work():
    work = dist.all_reduce(x := own(), async_op=True)
    doubled = work.get_future().then(lambda future: future.value()[0] * 2)
    assert work.wait()
    poll(work)
    assert_equal([x, doubled.wait()], [sum(of_all()), sum(of_all()) * 2])
    dist.barrier(async_op=True).wait()

    # Polling alone completes a send and a receive.
    if get_rank() == 0:
        poll(dist.isend(own(), 1))
    elif get_rank() == 1:
        poll(dist.irecv(x := own(), 0))
        assert_equal(x, data(0))


def check_receiving_from_any_rank():
    """Rank 0 answers only when it has heard all ranks, so some ranks already wait to receive."""
    others = list(range(1, get_world_size()))
    if get_rank() == 0:
        received = {dist.recv(x := own(), tag=3): x for _ in others}
        assert_equal(received, {other: data(other) for other in others})
        for other in others:
            dist.send(received[other] + 1, other)
    else:
        dist.send(own(), 0, tag=3)
        source = dist.recv(x := own())
        assert source == 0
        assert_equal(x, data(get_rank()) + 1)


def exchange_functionally(x):
    group = dist.group.WORLD
    x = functional.all_reduce(x + 1, "sum", group)
    x = functional.all_gather_single(x * 2, 0, group)
    x = functional.all_to_all_single(x, None, None, group)
    return functional.reduce_scatter_single(x - 1, "avg", 0, group) + 0


def check_functional_collectives():
    expected = (sum(of_all()) + get_world_size()) * 2 - 1
    assert_equal(exchange_functionally(own()), expected)
    assert_equal(torch.compile(exchange_functionally, fullgraph=True)(own()), expected)


def check_bad_arguments():
    size = get_world_size()
    with pytest.raises(ValueError, match="needs a tensor of"):
        dist.all_gather_single(own(5), own(2))
    with pytest.raises(TypeError, match="one dtype"):
        dist.all_gather_single(own(size).double(), own(1))
    with pytest.raises(TypeError, match="integers or booleans"):
        dist.all_reduce(own(), ReduceOp.BOR)
    with pytest.raises(ValueError, match="cannot divide"):
        dist.all_to_all_single(own(size + 1), own(size + 1))
    check_each_kind()


def check_ranks_that_disagree():
    rank, size = get_rank(), get_world_size()
    with pytest.raises(dist.DistBackendError, match=r"all_reduce on 2 elements.*"):
        dist.all_reduce(x := own(3 if rank == 1 else 2))
        x.cpu()
    with pytest.raises(dist.DistBackendError, match="barrier"):
        dist.barrier() if rank == 0 else dist.broadcast(own(), 0)
        torch.tpu.synchronize()
    with pytest.raises(dist.DistBackendError, match="rank 1 expects other numbers of rows"):
        counts = [1] * size if rank != 1 else [0, 2] + [1] * (size - 2)
        dist.all_to_all_single(own(size), own(size), counts, [1] * size)
        torch.tpu.synchronize()
    check_each_kind()
