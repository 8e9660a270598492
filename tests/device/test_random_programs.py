"""Random programs of views, writes and arithmetic, cut in random places, against the CPU."""

import random

import mixed_programs
import pytest
import torch

from support import MODES, buckets, mode
from torch_tpu import _C

STEPS = 40


def some_dim(rng, x):
    return rng.randrange(x.dim())


def sliced(rng, x):
    dim = some_dim(rng, x)
    start = rng.randrange(x.size(dim))
    part = slice(start, rng.randint(start + 1, x.size(dim)), rng.randint(1, 3))
    return x[(slice(None),) * dim + (part,)]


def unfolded(rng, x):
    dim = some_dim(rng, x)
    return x.unfold(dim, rng.randint(1, x.size(dim)), rng.randint(1, 3))


def anywhere(rng, x):
    """Returns a view with any strides and offset that fit the storage, overlapping or not."""
    room = x.untyped_storage().nbytes() // x.itemsize
    strides = [rng.randint(0, (room - 1) // 3) for _ in range(2)]
    return x.as_strided((2, 3), strides, rng.randint(0, room - 1 - strides[0] - 2 * strides[1]))


def positions(rng, x):
    count = rng.randint(1, len(x))
    return torch.tensor(rng.sample(range(len(x)), count)).to(x.device)


def like(rng, x, other):
    """Returns a new tensor of the shape of `x`, made from `other`."""
    repeats = x.numel() // other.numel() + 1
    return other.flatten().repeat(repeats)[: x.numel()].view(x.shape).to(x.dtype, copy=True)


VIEWS = [
    sliced,
    sliced,
    unfolded,
    anywhere,
    lambda rng, x: x.permute(rng.sample(range(x.dim()), x.dim())),
    lambda rng, x: x.select(0, rng.randrange(len(x))),
    lambda rng, x: x.unsqueeze(some_dim(rng, x)),
    lambda rng, x: x.expand(2, *x.shape),
    lambda rng, x: x[None].diagonal(0, -1, -2),
    lambda rng, x: x.reshape(-1),
    lambda rng, x: x.reshape(x.shape[::-1]),
]
# Results stay whole numbers of a modest size, so every comparison is exact.
COMPUTATIONS = [
    lambda rng, x, y: (x * rng.randint(-3, 3) + like(rng, x, y)) % 101,
    lambda rng, x, y: x.cumsum(some_dim(rng, x), dtype=x.dtype) % 101,
    lambda rng, x, y: x.amax(some_dim(rng, x), keepdim=True),
    lambda rng, x, y: x.clone(),
    lambda rng, x, y: x.contiguous(),
    lambda rng, x, y: x.to(rng.choice([torch.float32, torch.int64, torch.float64])),
    lambda rng, x, y: x[positions(rng, x)],
    lambda rng, x, y: torch.cat([x, like(rng, x, y)], some_dim(rng, x)),
    lambda rng, x, y: x.contiguous().cpu().to(x.device, copy=True),
]
WRITES = [
    lambda rng, x, y: x.add_(rng.randint(1, 9)),
    lambda rng, x, y: x.fill_(rng.randint(1, 9)),
    lambda rng, x, y: x.copy_(like(rng, x, y)),
    lambda rng, x, y: x.copy_(like(rng, x, y).cpu()),
    lambda rng, x, y: x.sub_(like(rng, x, y)),
    lambda rng, x, y: x.masked_fill_(like(rng, x, y) % 2 == 0, -1),
    lambda rng, x, y: x.index_fill_(0, positions(rng, x), 7),
    lambda rng, x, y: torch.neg(like(rng, x, y), out=x),
]


def overlaps_itself(x):
    room = x.untyped_storage().nbytes() // x.itemsize
    addresses = torch.arange(room).as_strided(x.shape, x.stride(), x.storage_offset())
    return addresses.unique().numel() < x.numel()


def tensors_of(seed, device, dtype):
    """Returns every value that the program read on its way, and the tensors that it ends with."""
    rng = random.Random(seed)
    shapes = [(24,), (4, 6), (2, 3, 4), (3, 1, 5)]
    pool = [torch.arange(torch.Size(s).numel(), dtype=dtype).view(s).to(device) for s in shapes]
    seen = []
    for _ in range(STEPS):
        x, y, kind = rng.choice(pool), rng.choice(pool), rng.random()
        if kind < 0.4:
            pool.append(rng.choice(VIEWS)(rng, x))
        elif kind < 0.6:
            pool.append(rng.choice(COMPUTATIONS)(rng, x, y))
        elif not overlaps_itself(x):
            rng.choice(WRITES)(rng, x, y)
        pool = [t for t in pool if 0 < t.dim() < 6 and t.numel() < 500]

        event = rng.random()
        if event < 0.1:
            _C.cut(_C.CutReason.MARK_STEP)
        elif event < 0.15:
            seen.append(rng.choice(pool).tolist())
        elif event < 0.3 and len(pool) > 3:
            pool.pop(rng.randrange(len(pool)))
    return seen, pool


def run(seed, device):
    seen, pool = tensors_of(seed, device, torch.float32)
    return seen, [(t.tolist(), t.dtype) for t in pool]


@pytest.mark.parametrize("name", MODES)
@pytest.mark.parametrize("seed", range(25))
def test_a_random_program_matches_the_cpu(seed, name):
    with mode(name):
        assert run(seed, "tpu") == run(seed, "cpu")


@pytest.mark.parametrize("seed", range(25, 50))
def test_padding_never_shows_in_a_random_program(seed):
    with buckets("poisoned"):
        assert run(seed, "tpu") == run(seed, "cpu")


@pytest.mark.parametrize("seed", range(50))
def test_the_host_follows_the_integers_of_a_random_program(seed):
    (_, found), (_, expected) = (tensors_of(seed, device, torch.int64) for device in ("tpu", "cpu"))
    table = torch.ones(1, device="tpu")
    for ours, theirs in zip(found, expected, strict=True):
        # If the host's copy of an element is wrong, the difference is an index out of range.
        index = (ours.long() - theirs.long().to("tpu")).flatten()
        assert table.index_select(0, index).sum().item() == ours.numel()


@pytest.mark.parametrize("seed", range(50))
def test_a_random_program_that_mixes_features_matches_the_cpu(seed):
    mixed_programs.check(seed)
