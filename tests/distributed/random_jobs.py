"""Seeded jobs whose ranks make the same calls, but read and cut at places of their own.

Each rank also follows all ranks' values on the CPU. They are small integers, exact in any dtype.
"""

import random

import torch
import torch.distributed as dist
from collectives import assert_equal, data
from torch.distributed import get_rank, get_world_size

from support import buckets

# Groups of one to four ranks divide this many rows.
ROWS = 12
CALLS_PER_ROUND = 6


def all_reduce(x, group, is_async):
    return x, dist.all_reduce(x, group=group, async_op=is_async)


def broadcast(x, group, is_async):
    return x, dist.broadcast(x, group=group, async_op=is_async, group_src=1)


def all_gather(x, group, is_async):
    out = torch.empty_like(x)
    return out, dist.all_gather_single(out, x[: ROWS // group.size()], group, is_async)


def reduce_scatter(x, group, is_async):
    out = x[: ROWS // group.size()]
    return x, dist.reduce_scatter_single(out, x.clone(), group=group, async_op=is_async)


def all_to_all(x, group, is_async):
    out = torch.empty_like(x)
    return out, dist.all_to_all_single(out, x, group=group, async_op=is_async)


def pass_round_a_ring(x, group, is_async):
    out, rank, size = torch.empty_like(x), group.rank(), group.size()
    sending = dist.isend(x, group=group, group_dst=(rank + 1) % size)
    dist.recv(out, group=group, group_src=(rank - 1) % size)
    return out, sending


def chunk(x, index, inputs):
    return x.chunk(len(inputs))[index]


# What each call gives to member `i`, from the inputs of all members.
RESULTS = {
    all_reduce: lambda xs, i: sum(xs),
    broadcast: lambda xs, i: xs[1],
    all_gather: lambda xs, i: torch.cat([chunk(x, 0, xs) for x in xs]),
    reduce_scatter: lambda xs, i: torch.cat([chunk(sum(xs), i, xs), *xs[i].chunk(len(xs))[1:]]),
    all_to_all: lambda xs, i: torch.cat([chunk(x, i, xs) for x in xs]),
    pass_round_a_ring: lambda xs, i: xs[i - 1],
}


def stir(x):
    """Mixes the columns, so that padding that leaks into a value shows."""
    return (x + x.flip(1) * 2 + x.amax(1, keepdim=True)) % 5


class Variable:
    def __init__(self, seed, length, dtype):
        ranks = range(get_world_size())
        self.expected = [data(seed + rank, ROWS, length, dtype=dtype) for rank in ranks]
        self._tensor, self._work = self.expected[get_rank()].tpu(), None

    def tensor(self):
        if self._work:
            self._work.wait()
            self._work = None
        return self._tensor

    def exchange(self, call, groups, is_async):
        """`groups` maps the members of disjoint groups to the groups."""
        self._tensor, self.expected = stir(self.tensor()), [*map(stir, self.expected)]
        for members, group in groups.items():
            inputs = [self.expected[rank] for rank in members]
            for index, rank in enumerate(members):
                self.expected[rank] = RESULTS[call](inputs, index)
            if get_rank() in members:
                self._tensor, self._work = call(self._tensor, group, is_async)

    def check(self):
        assert_equal(self.tensor(), self.expected[get_rank()])


def divisions():
    """Returns ways to divide the ranks into groups. The last one leaves a rank out."""
    ranks = tuple(range(get_world_size()))
    ways = [[ranks], [ranks[:2], ranks[2:]], [ranks[::2], ranks[1::2]], [ranks[1:]]]
    return [{part: dist.new_group(list(part)) for part in way if len(part) > 1} for way in ways]


def deviate(variable, private, kept):
    action = private.choice(["read", "cut", "synchronize", "compute", "keep"])
    if action == "read":
        variable.check()
    elif action == "cut":
        torch.tpu.current_stream().query()
    elif action == "synchronize":
        torch.tpu.synchronize()
    else:
        kept.append(variable.tensor().sum() if action == "compute" else variable.tensor().clone())


def run_job(seed, rounds, ways):
    common, private = random.Random(seed), random.Random(f"{seed} on rank {get_rank()}")
    for _ in range(rounds):
        dtype = common.choice([torch.float32, torch.bfloat16, torch.int32])
        length = common.randint(2, 9)
        variables = [Variable(common.randrange(1000), length, dtype) for _ in range(2)]
        # In a calm round the ranks mostly agree, so that their programs are fused.
        is_calm, kept = common.random() < 0.4, []
        calls = list(RESULTS)[: 5 if is_calm else None]
        for _ in range(CALLS_PER_ROUND):
            groups = common.choice(ways[:3] if is_calm else ways)
            common.choice(variables).exchange(common.choice(calls), groups, common.random() < 0.5)
            if not is_calm and private.random() < 0.4:
                deviate(private.choice(variables), private, kept)
        for variable in variables:
            variable.tensor()
        for variable in variables:
            variable.check()


def run_jobs(seeds, rounds):
    ways = divisions()
    for seed in seeds:
        with buckets("poisoned" if seed % 2 else "on"):
            run_job(seed, rounds, ways)
