"""An integer argument that changes at every step becomes data, and stops compiling."""

from random import Random

import pytest
import torch
import torch.nn.functional as F

from support import assert_matches_cpu, buckets, new_programs, with_gradients

SIDE = 24


def span(random):
    return slice(*sorted(random.sample(range(SIDE + 1), 2)))


def cut_and_mix(x, random):
    box = ..., span(random), span(random)
    mixed = x.clone()
    mixed[box] = x.flip(0)[box]
    return mixed


def translate(x, random):
    right, down = random.randint(-6, 6), random.randint(-6, 6)
    return F.pad(x, (right, -right, down, -down))


def crop(x, random, shortest=11):
    top, left = random.randint(0, 4), random.randint(0, 4)
    height, width = random.randint(shortest, 19), random.randint(shortest, 19)
    return x[..., top : top + height, left : left + width]


def crop_and_resize(x, random):
    return F.interpolate(crop(x, random), (10, 10), mode="bilinear", antialias=True)


def pool_whole_length(x, random):
    rows = x[0, ..., : random.randint(2, SIDE)].cos()
    return F.max_pool1d(rows, rows.shape[-1]) + F.avg_pool1d(rows, rows.shape[-1])


def pool_any_way(x, random):
    size, stride = random.randint(2, 9), (random.randint(1, 4), random.randint(1, SIDE))
    margin, ceil_mode = random.randint(0, size // 2), random.random() < 0.5
    maxima, positions = F.max_pool2d(x, size, stride, margin, random.randint(1, 2), ceil_mode, True)
    return maxima, positions, F.avg_pool2d(x, size, stride, margin, ceil_mode)


# Each function takes images of shape [2, 3, SIDE, SIDE], and the source of its integers.
MOVES = {
    "roll": lambda x, random: x.roll((random.randint(-30, 30), random.randint(1, 9)), (2, 3)),
    "window": lambda x, random: (x * 2).narrow(2, random.randrange(16), 8).cos(),
    "band": lambda x, random: x.tril(random.randint(-30, 30)),
    "diagonal": lambda x, random: x.diagonal(random.randint(-20, 20), 2, 3).cos(),
    "diagonal matrix": lambda x, random: x[0, 0, 0].diag_embed(random.randint(-9, 9)),
    "translate": translate,
    "cut and mix": cut_and_mix,
    "crop and resize": crop_and_resize,
    "adaptive average": lambda x, random: F.adaptive_avg_pool2d(crop(x, random, 5), 4),
    "adaptive maximum": lambda x, random: F.adaptive_max_pool2d(crop(x, random, 5), 4),
    "step": lambda x, random: x[..., :: random.randint(1, SIDE)].cos(),
    "pooling window": lambda x, random: F.avg_pool2d(x, random.randint(1, SIDE)),
}


def count_thirty_steps(move, dtype=torch.float32, **tolerances):
    x = torch.randn(2, 3, SIDE, SIDE).to(dtype)
    torch.tpu.reset_metrics()
    for step in range(30):
        assert_matches_cpu(lambda x, seed=step: move(x, Random(seed)), x, **tolerances)
    return new_programs()


@pytest.mark.parametrize("name", MOVES)
def test_thirty_steps_take_at_most_twelve_programs(name):
    assert count_thirty_steps(MOVES[name], atol=1e-5, rtol=1e-5) <= 12


@pytest.mark.parametrize("name", ["diagonal matrix", "crop and resize"])
def test_poison_reaches_no_gradient_through_a_step_or_a_table_that_varies(name):
    both = with_gradients(lambda x: MOVES[name](x, Random(0)))
    with buckets("poisoned"):
        assert_matches_cpu(both, torch.randn(2, 3, SIDE, SIDE), atol=1e-5, rtol=1e-5)


def test_training_through_a_pooling_over_the_whole_length():
    def both(x, random):
        seed = random.random()
        return with_gradients(lambda x: pool_whole_length(x, Random(seed)))(x)

    assert count_thirty_steps(both, atol=1e-5, rtol=1e-5) <= 12


def test_poison_reaches_no_window_that_varies():
    with buckets("poisoned"):
        for seed in range(4):
            x = torch.randn(2, 3, SIDE - 1, SIDE - 2)
            assert_matches_cpu(
                lambda x, s=seed: pool_any_way(x, Random(s)), x, atol=1e-5, rtol=1e-5
            )


@pytest.mark.mesh("data=2", small=True)
def test_in_bfloat16_on_a_mesh():
    def resize_in_float32(x, random):
        return crop_and_resize(x.float(), random).bfloat16()

    for move in MOVES["diagonal matrix"], MOVES["pooling window"], resize_in_float32:
        assert count_thirty_steps(move, torch.bfloat16) <= 12


def test_under_torch_compile():
    def shifted(x, shift):
        return x.roll(shift, 2).tril(shift - 20).cos()

    compiled = torch.compile(shifted)

    def move(x, random):
        return (shifted if x.is_cpu else compiled)(x, random.randint(2, 40))

    assert count_thirty_steps(move) <= 12
