"""Chains of ops between random shardings, which reach the rare paths of XLA's partitioner.

The values are small integers, so the mesh has to give exactly the CPU's results. As a script, on
a mesh, this checks a range of seeds: random_shardings.py FIRST COUNT
"""

import random
import sys

import torch
import torch.nn.functional as F

from support import split_small_arrays
from torch_tpu import _C

SIZES = [1, 2, 3, 4, 6, 8, 12, 16]
CHAINS_PER_PROGRAM = 4


def integers(rng, shape, like):
    generator = torch.Generator().manual_seed(rng.randrange(1000))
    return torch.randint(-2, 3, tuple(shape), generator=generator).to(like)


def positions(rng, x, dim, shape):
    generator = torch.Generator().manual_seed(rng.randrange(1000))
    return torch.randint(x.size(dim), tuple(shape), generator=generator).to(x.device)


def window(rng, x, dim):
    start = rng.randrange(x.size(dim))
    return x.narrow(dim, start, rng.randint(1, x.size(dim) - start))


def shift(rng, x, dim):
    padded = F.pad(x.movedim(dim, -1), (1, 1)).movedim(-1, dim)
    return padded.narrow(dim, rng.randrange(3), x.size(dim))


def write_window(rng, x, dim):
    part = window(rng, x := x.clone(), dim)
    part.copy_(integers(rng, part.shape, x))
    return x


def write_rows(rng, x, dim):
    rows = torch.tensor(rng.sample(range(x.size(dim)), (x.size(dim) + 1) // 2), device=x.device)
    return x.index_copy(dim, rows, x.flip(dim).narrow(dim, 0, len(rows)))


def convolve(rng, x, dim):
    """Returns the output times the sum of the weight's gradient, and checks the input's too."""
    groups = rng.choice([count for count in (1, 2, x.size(1)) if x.size(1) % count == 0])
    shape = (groups * rng.choice([1, 2, 4]), x.size(1) // groups, 3, 3)
    x, weight = x.detach().requires_grad_(), integers(rng, shape, x).requires_grad_()
    y = F.conv2d(x, resharded(rng, weight), None, rng.choice([1, 2]), 1, 1, groups)
    of_x, of_weight = torch.autograd.grad(y, (x, weight), resharded(rng, integers(rng, y.shape, y)))
    return rng.choice([y.detach(), of_x, of_weight]) % 5


def pool(rng, x, dim):
    x = x.detach().requires_grad_()
    y = F.max_pool2d(x, 3, rng.choice([1, 2]), 1)
    return rng.choice([y.detach(), *torch.autograd.grad(y, x, integers(rng, y.shape, y))])


def multiply(rng, x, dim):
    weight = integers(rng, (rng.choice(SIZES), x.size(-1)), x).requires_grad_(rng.random() < 0.5)
    return F.linear(x, resharded(rng, weight)).detach() % 5


OPS = [
    window,
    shift,
    write_window,
    write_rows,
    convolve,
    pool,
    multiply,
    lambda rng, x, dim: x.roll(rng.randint(1, 3), dim),
    lambda rng, x, dim: x.flip(dim),
    lambda rng, x, dim: x.cumsum(dim),
    lambda rng, x, dim: x.sort(dim).values,
    lambda rng, x, dim: x.topk((x.size(dim) + 1) // 2, dim).values,
    lambda rng, x, dim: x.argmax(dim, keepdim=True).to(x),
    lambda rng, x, dim: x - x.sum(dim, keepdim=True) % 3,
    lambda rng, x, dim: x.movedim(dim, 0)[:: rng.choice([2, 3])],
    lambda rng, x, dim: x.reshape(rng.sample(x.shape, 4)),
    lambda rng, x, dim: torch.cat([window(rng, x, dim), x], dim),
    lambda rng, x, dim: x.index_select(dim, positions(rng, x, dim, [rng.choice(SIZES)])),
    lambda rng, x, dim: x.gather(dim, positions(rng, x, dim, x.shape)),
    lambda rng, x, dim: x.scatter_add(dim, positions(rng, x, dim, x.shape), x),
    lambda rng, x, dim: x.scatter_reduce(dim, positions(rng, x, dim, x.shape), -x, "amax"),
]


def resharded(rng, x):
    """Leaves the tensor alone, or splits random dimensions of it."""
    axes = _C.mesh_axes()
    dims = [rng.randrange(-1, x.dim()) for _ in axes]
    if rng.random() < 0.4 or x.is_cpu:
        return x
    spec = [
        [name for (name, _), d in zip(axes, dims, strict=True) if d == dim]
        for dim in range(x.dim())
    ]
    return torch.tpu.shard(x, spec)


def chain(seed, device):
    rng = random.Random(seed)
    x = integers(rng, rng.choices(SIZES, k=4), torch.empty(0, device=device))
    for op in rng.choices(OPS, k=3):
        x = op(rng, resharded(rng, x), rng.randrange(4))
    return resharded(rng, x)


def check(first, count):
    split_small_arrays()
    for start in range(first, first + count, CHAINS_PER_PROGRAM):
        seeds = range(start, start + CHAINS_PER_PROGRAM)
        results = [chain(seed, "tpu") for seed in seeds]
        for seed, result in zip(seeds, results, strict=True):
            assert torch.equal(result.cpu(), chain(seed, "cpu")), f"seed {seed}"


if __name__ == "__main__":
    check(*map(int, sys.argv[1:]))
