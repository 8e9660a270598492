"""A value does not depend on which ops share its program. The oracle is the `per_op` mode."""

import random
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F

from support import assert_matches_cpu, buckets, mode, to

# The rewrites that these tests look for include LLVM's, such as fused multiply-add.
pytestmark = pytest.mark.optimized

EXTREMES = [0, 1, -1, 0.3, 1e-8, 88.8, 100, -100, 1e-30, 1e-20, -1e20, 1e30, 3e38, inf, -inf, nan]

# XLA would rewrite each of these formulas.
FORMULAS = {
    "a product and a sum": lambda a, b, c: a * b + c,
    "a product, moved, and a sum": lambda a, b, c: c - (-(a * b)).flip(0).where(c > 0, a),
    "a product written into a slice": lambda a, b, c: c.slice_scatter((a * b)[3:], 0, 3) + a,
    "an outer product and a sum": lambda a, b, c: a[:9, None] @ b[None] + c,
    "a product that cancels in a sum": lambda a, b, c: torch.stack([a * b, -a * b]).sum(0),
    "a sum of copies and a sum": lambda a, b, c: a.expand(3, -1).sum(0) + c,
    "a product and log1p": lambda a, b, c: (a * b).log1p(),
    "a quotient divided": lambda a, b, c: a / b / c,
    "a quotient, zeros and a division": lambda a, b, c: (a / b + torch.zeros_like(a)) / c,
    "a division by a quotient": lambda a, b, c: a / (b / c),
    "a division by a sigmoid": lambda a, b, c: a / b.sigmoid(),
    "a division by an exponential": lambda a, b, c: a / b.exp(),
    "a division by a power": lambda a, b, c: a / b**c,
    "a division by a root": lambda a, b, c: a / b.sqrt(),
    "a division by a scalar": lambda a, b, c: a / 3e38 + b / 7,
    "the log of an exponential": lambda a, b, c: a.exp().log(),
    "the log of a power": lambda a, b, c: (a**b).log(),
    "a product of exponentials": lambda a, b, c: a.exp() * b.exp(),
    "the root of a square": lambda a, b, c: (a * a).sqrt(),
    "a product with a mask": lambda a, b, c: a * (b > c),
    "a quotient of a mask": lambda a, b, c: (a > b) / c[0],
    "two scalings": lambda a, b, c: a * 1e20 * 1e-20,
    "two shifts": lambda a, b, c: 1 - a + 1e-8,
    "the sign of a magnitude": lambda a, b, c: (a.abs() >= 0) | (b.relu() >= 0) | (c * c >= 0),
}

STEPS = [
    torch.add,
    torch.sub,
    torch.mul,
    torch.div,
    torch.pow,
    torch.maximum,
    lambda a, b: a * (b > 0),
    lambda a, b: a.where(b >= 0, b),
    lambda a, _: a - a.amax(),
    lambda a, _: a * 0.3,
    lambda a, _: a / 3,
    lambda a, _: 1 - a,
    lambda a, _: a.flip(0),
    lambda a, _: a.square(),
    lambda a, _: a.reciprocal(),
    lambda a, _: a.exp(),
    lambda a, _: a.log(),
    lambda a, _: a.sqrt(),
    lambda a, _: a.rsqrt(),
    lambda a, _: a.sigmoid(),
    lambda a, _: a.abs(),
]


def operands(dtype=torch.float32):
    """Three vectors, which begin with zeros and then mix ordinary and extreme values."""
    extremes = torch.tensor(EXTREMES)[torch.randint(len(EXTREMES), (3, 1500))]
    return list(torch.cat([torch.zeros(3, 1), torch.randn(3, 250), extremes], 1).to(dtype))


def assert_same_as_op_by_op(formulas, way, dtype=torch.float32):
    # XLA leaves some values alone if they have several uses, so the formulas share no operand.
    def run(all_operands):
        return {name: f(*all_operands[name]) for name, f in formulas.items()}

    arguments = to("tpu", {name: operands(dtype) for name in formulas})
    with mode("per_op"):
        expected = to("cpu", run(arguments))
    with buckets("poisoned" if way == "padded" else "off"):
        actual = to("cpu", (torch.compile(run) if way == "compiled" else run)(arguments))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("way", ["eager", "compiled", "padded"])
def test_formulas_that_xla_would_rewrite(way):
    assert_same_as_op_by_op(FORMULAS, way)


def random_chain(seed):
    draw = random.Random(seed)
    steps = [(draw.choice(STEPS), draw.randrange(3 + i), draw.random() < 0.5) for i in range(5)]

    def chain(*values):
        for step, other, swaps in steps:
            first, second = values[-1], values[other]
            values = (*values, step(second, first) if swaps and other < 3 else step(first, second))
        return values[-1]

    return chain


@pytest.mark.parametrize(
    ("way", "dtype"),
    [("eager", torch.float32), ("compiled", torch.float32), ("padded", torch.bfloat16)],
    ids=str,
)
def test_random_chains_of_ops_on_extreme_values(way, dtype):
    seeds = [f"{way} {number}" for number in range(24)]
    assert_same_as_op_by_op({seed: random_chain(seed) for seed in seeds}, way, dtype)


def test_a_row_minus_its_minimum_is_never_negative():
    scaled = torch.rand(200, 16).tpu() * 0.229
    assert (scaled - scaled.amin(1, keepdim=True)).amin(1).tolist() == [0] * 200


def test_a_softmax_of_large_scaled_scores():
    def softmaxes(x):
        return (x * 0.3).softmax(-1), (x * 0.3).log_softmax(-1)

    fills = torch.tensor([-1e9, -1e10, -1e20, torch.finfo().min])
    assert_matches_cpu(softmaxes, fills[:, None].repeat(1, 8))


def test_attention_with_exploding_scores():
    query, value = torch.randn(2, 1, 2, 8, 128)
    assert_matches_cpu(F.scaled_dot_product_attention, query * 3e4, query * 3e4, value)


def test_the_logarithm_of_a_complex_exponential_takes_the_principal_branch():
    assert_matches_cpu(lambda z: z.exp().log(), torch.tensor([1 + 5j, -2 - 9j]))


def test_ops_that_xla_leaves_alone_get_no_guard():
    def layer(x, weight):
        return (x @ weight + x).relu().tanh() * x

    text = torch.tpu.export_stablehlo(layer, (torch.ones(4, 4), torch.ones(4, 4)))
    assert "stablehlo.select" not in text
