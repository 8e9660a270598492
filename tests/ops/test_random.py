"""Random ops: their distributions, and that a seed determines their draws."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import distributions

from support import MODES, counted, mode

COUNT = 20_000
# Seeds are fixed, so a test that passes once always passes.
SIGNIFICANCE = 1e-4


def full(value, dtype=torch.float32):
    return torch.full((COUNT,), value, dtype=dtype, device="tpu")


CONTINUOUS = {
    "uniform": (lambda: full(0).uniform_(-2, 3), stats.uniform(-2, 5)),
    "uniform float64": (lambda: torch.rand_like(full(0, torch.float64)), stats.uniform()),
    "normal": (lambda: full(0).normal_(1, 2), stats.norm(1, 2)),
    "normal of tensors": (lambda: torch.normal(full(1), full(3)), stats.norm(1, 3)),
    "normal float16": (lambda: torch.randn_like(full(0, torch.float16)), stats.norm()),
    "complex normal": (lambda: full(0, torch.complex64).normal_().imag, stats.norm(0, 0.5**0.5)),
    "log normal": (lambda: full(0).log_normal_(0, 0.5), stats.lognorm(0.5)),
    "exponential": (lambda: full(0).exponential_(4), stats.expon(0, 0.25)),
    "cauchy": (lambda: full(0).cauchy_(1, 2), stats.cauchy(1, 2)),
    "small gamma": (lambda: torch._standard_gamma(full(0.3)), stats.gamma(0.3)),
    "large gamma": (lambda: torch._standard_gamma(full(5000)), stats.gamma(5000)),
    "beta": (lambda: distributions.Beta(full(2), full(0.5)).sample(), stats.beta(2, 0.5)),
    "rrelu": (lambda: F.rrelu(full(-1), 0.1, 0.4, training=True), stats.uniform(-0.4, 0.3)),
}
WEIGHTS = [0.1, 0.0, 0.6, 0.3]
CATEGORIES = stats.rv_discrete(values=(range(4), WEIGHTS))
DISCRETE = {
    "integers": (lambda: torch.randint(-3, 8, (COUNT,), device="tpu"), stats.randint(-3, 8)),
    "wide integers": (lambda: full(0, torch.int64).random_(1 << 40) >> 37, stats.randint(0, 8)),
    "bernoulli": (lambda: full(0).bernoulli_(0.2), stats.bernoulli(0.2)),
    "bernoulli of a tensor": (lambda: full(0.7).bernoulli(), stats.bernoulli(0.7)),
    "dropout": (lambda: F.dropout(full(0.75), 0.25).round(), stats.bernoulli(0.75)),
    "geometric": (lambda: full(0).geometric_(0.3), stats.geom(0.3)),
    "small poisson": (lambda: torch.poisson(full(2.5)), stats.poisson(2.5)),
    "large poisson": (lambda: torch.poisson(full(700)), stats.poisson(700)),
    "binomial": (lambda: torch.binomial(full(37), full(0.2)), stats.binom(37, 0.2)),
    "multinomial": (lambda: torch.tensor(WEIGHTS).tpu().multinomial(COUNT, True), CATEGORIES),
    "one of each row": (
        lambda: (full(1)[:, None] * torch.tensor(WEIGHTS).tpu()).multinomial(1),
        CATEGORIES,
    ),
    "permutation": (
        lambda: torch.randperm(10**6, device="tpu")[:COUNT] // 10**5,
        stats.randint(0, 10),
    ),
}


def drawn(draw):
    samples = draw()
    assert counted("bytes_to_device") < 1000, "the numbers came from the host"
    return samples.cpu().double().flatten().numpy()


@pytest.mark.parametrize(("draw", "law"), CONTINUOUS.values(), ids=CONTINUOUS)
def test_a_continuous_distribution(draw, law):
    samples = drawn(draw)
    assert stats.kstest(samples, law.cdf).pvalue > SIGNIFICANCE
    assert stats.spearmanr(samples, drawn(draw)).pvalue > SIGNIFICANCE


@pytest.mark.parametrize(("draw", "law"), DISCRETE.values(), ids=DISCRETE)
def test_a_discrete_distribution(draw, law):
    samples = drawn(draw)
    assert (law.pmf(samples) > 0).all()
    # Spreading each sample evenly over its step of the CDF makes the samples uniform.
    spread = law.cdf(samples) - law.pmf(samples) * np.random.default_rng(0).random(COUNT)
    assert stats.kstest(spread, "uniform").pvalue > SIGNIFICANCE


def test_draws_without_replacement_are_distinct():
    assert sorted(torch.randperm(500, device="tpu").tolist()) == list(range(500))
    assert sorted(torch.tensor(WEIGHTS).tpu().multinomial(3).tolist()) == [0, 2, 3]


def test_certain_outcomes():
    assert torch.binomial(full(9)[:2], torch.tensor([0.0, 1]).tpu()).tolist() == [0, 9]
    assert not torch.poisson(full(0)).any() and full(1).bernoulli().all()


def test_reparameterized_gamma_samples_have_the_gradient_of_their_mean():
    shape = full(1.5).requires_grad_()
    distributions.Gamma(shape, 2.0).rsample().sum().backward()
    assert shape.grad.mean().item() == pytest.approx(1 / 2, abs=0.01)


def test_bfloat16_beta_samples_stay_inside_their_support_and_have_gradients():
    a, b = full(2, torch.bfloat16).requires_grad_(), full(0.25, torch.bfloat16)
    samples = distributions.Beta(a, b).rsample()
    assert samples.dtype == torch.bfloat16 and samples.max() < 1
    assert samples.float().mean().item() == pytest.approx(2 / 2.25, abs=0.01)
    (samples.sum() + distributions.Gamma(a, 2.0).rsample().sum()).backward()
    assert a.grad.float().mean().item() == pytest.approx(0.25 / 2.25**2 + 1 / 2, abs=0.01)


def test_beta_samples_move_with_their_shape_as_the_quantiles_do():
    a, b = np.array([[0.3, 2, 40, 900, 5], [0.5, 0.4, 70, 3, 5]])
    levels, step = np.array([[0.02], [0.5], [0.97]]), 1e-5 * a
    x = stats.beta.ppf(levels, a, b)
    slopes = (stats.beta.ppf(levels, a + step, b) - stats.beta.ppf(levels, a - step, b)) / (
        2 * step
    )
    operands = (torch.tensor(v).tpu() for v in np.broadcast_arrays(x, a, a + b))
    np.testing.assert_allclose(torch._dirichlet_grad(*operands).cpu() * (1 - x), slopes, rtol=1e-6)


def test_dropout_in_attention_keeps_the_mean():
    x = torch.ones(8, 4, 64, 8, device="tpu")
    y = F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
    assert y.mean().item() == pytest.approx(1, abs=0.02) and y.std() > 0.1


def test_a_seed_gives_the_same_numbers_wherever_the_cuts_fall():
    def draws(name):
        torch.manual_seed(5)
        with mode(name):
            kinds = [
                CONTINUOUS["normal"],
                CONTINUOUS["uniform"],
                DISCRETE["dropout"],
                DISCRETE["binomial"],
            ]
            full(0).uniform_()  # Nothing reads this draw, so a fused program leaves it out.
            return torch.stack([draw() for draw, _ in kinds]).cpu()

    fused, *others = map(draws, MODES)
    for other in others:
        assert torch.equal(other[1:], fused[1:])
        # As in any arithmetic, fusing may round a multiply and an add once instead of twice.
        torch.testing.assert_close(other[0], fused[0], rtol=0, atol=1e-6)
