"""Every class of `torch.distributions`, against the CPU. `make test-tensors` runs these tests."""

import pytest
import torch
from scipy import stats
from torch import distributions

pytestmark = pytest.mark.whole_lane

COUNT = 4000
# Seeds are fixed, so a test that passes once always passes.
SIGNIFICANCE = 1e-4
CHANCES, MEANS, COVARIANCE = [0.2, 0.5, 0.3], [0.0, 1.0], [[2.0, 0.5], [0.5, 1.0]]
PARAMETERS = {
    "Bernoulli": [0.3],
    "Beta": [2.0, 0.7],
    "Binomial": [12.0, 0.3],
    "Categorical": [CHANCES],
    "Cauchy": [1.0, 2.0],
    "Chi2": [3.0],
    "ContinuousBernoulli": [0.3],
    "Dirichlet": [[0.5, 2.0, 3.0]],
    "Exponential": [2.0],
    "FisherSnedecor": [5.0, 9.0],
    "Gamma": [0.6, 2.0],
    "GeneralizedPareto": [0.0, 1.0, 0.2],
    "Geometric": [0.3],
    "Gumbel": [1.0, 2.0],
    "HalfCauchy": [2.0],
    "HalfNormal": [2.0],
    "Independent": [MEANS],
    "InverseGamma": [4.0, 2.0],
    "Kumaraswamy": [2.0, 3.0],
    "LKJCholesky": [2.0],
    "Laplace": [1.0, 2.0],
    "LogNormal": [0.0, 0.5],
    "LogisticNormal": [MEANS, [1.0, 0.5]],
    "LowRankMultivariateNormal": [MEANS, [[1.0], [0.5]], [1.0, 2.0]],
    "MixtureSameFamily": [CHANCES, [0.0, 2.0, 5.0]],
    "Multinomial": [CHANCES],
    "MultivariateNormal": [MEANS, COVARIANCE],
    "NegativeBinomial": [4.0, 0.4],
    "Normal": [1.0, 2.0],
    "OneHotCategorical": [CHANCES],
    "OneHotCategoricalStraightThrough": [CHANCES],
    "Pareto": [1.0, 4.0],
    "Poisson": [4.0],
    "RelaxedBernoulli": [0.8, 0.3],
    "RelaxedOneHotCategorical": [0.8, CHANCES],
    "StudentT": [5.0],
    "TransformedDistribution": [0.5],
    "Uniform": [-1.0, 2.0],
    "VonMises": [0.5, 2.0],
    "Weibull": [1.0, 2.0],
    "Wishart": [4.0, COVARIANCE],
}
# These classes take more than tensors.
BUILDERS = {
    "Independent": lambda mean: distributions.Independent(distributions.Normal(mean, 1.0), 1),
    "LKJCholesky": lambda concentration: distributions.LKJCholesky(3, concentration),
    "MixtureSameFamily": lambda chances, means: distributions.MixtureSameFamily(
        distributions.Categorical(chances), distributions.Normal(means, 1.0)
    ),
    "Multinomial": lambda chances: distributions.Multinomial(7, chances),
    "TransformedDistribution": lambda mean: distributions.TransformedDistribution(
        distributions.Normal(mean, 1.0), [distributions.TanhTransform()]
    ),
}
# Neither the CPU nor CUDA has a Cholesky factorization in bfloat16.
NEED_CHOLESKY = {"LowRankMultivariateNormal", "MultivariateNormal", "Wishart"}
for_each_distribution = pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.float32) for name in PARAMETERS]
    + [(name, torch.bfloat16) for name in PARAMETERS if name not in NEED_CHOLESKY],
    ids=str,
)


def build(name, device, dtype, factor=1.0):
    """Returns the distribution and its parameters."""
    leaves = [
        (torch.tensor(x) * factor).to(device, dtype).requires_grad_() for x in PARAMETERS[name]
    ]
    return BUILDERS.get(name, getattr(distributions, name))(*leaves), leaves


def gradients(total, leaves):
    return torch.autograd.grad(total, leaves, materialize_grads=True)


def on_the_cpu(compute, dtype):
    """The CPU lacks some samplers in bfloat16, and then gives its answer in float32."""
    try:
        return compute("cpu", dtype)
    except NotImplementedError:
        return compute("cpu", torch.float32)


def test_every_class_is_listed():
    names = {
        name for name in distributions.__all__ if hasattr(getattr(distributions, name), "icdf")
    }
    assert names - {"Distribution", "ExponentialFamily"} == set(PARAMETERS)


@for_each_distribution
def test_samples_follow_the_law_of_the_cpu(name, dtype):
    def draw(device, dtype):
        return build(name, device, dtype)[0].sample((COUNT,)).cpu()

    ours, theirs = draw("tpu", dtype), on_the_cpu(draw, dtype)
    theirs = theirs.to(dtype) if theirs.is_floating_point() else theirs
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    columns = (samples.double().reshape(COUNT, -1) for samples in (ours, theirs))
    assert stats.ks_2samp(*columns, method="asymp").pvalue.min() > SIGNIFICANCE


@for_each_distribution
def test_reparameterized_samples_have_the_mean_gradient_of_the_cpu(name, dtype):
    def slopes(device, dtype):
        law, leaves = build(name, device, dtype)
        if not law.has_rsample:
            pytest.skip("the distribution has no rsample")
        # The arctangent keeps the variance of the estimate small, also with heavy tails.
        mean = law.rsample((COUNT,)).reshape(COUNT, -1)[:, 0].float().atan().mean()
        return [slope.cpu().float() for slope in gradients(mean, leaves)]

    try:
        theirs = on_the_cpu(slopes, dtype)
    except RuntimeError as error:
        pytest.skip(f"the CPU fails too: {error}")
    tolerances = {"atol": 2 / COUNT**0.5, "rtol": 0.05}
    torch.testing.assert_close(slopes("tpu", dtype), theirs, equal_nan=True, **tolerances)


@for_each_distribution
def test_formulas_match_the_cpu(name, dtype):
    points = build(name, "tpu", dtype)[0].sample((5,))

    def formulas(device):
        (law, leaves), x = build(name, device, dtype), points.to(device)
        return {
            "log_prob": lambda: (law.log_prob(x), gradients(law.log_prob(x).sum(), leaves)),
            "entropy": law.entropy,
            "cdf": lambda: law.cdf(x),
            "icdf": lambda: law.icdf(torch.tensor([0.1, 0.6]).to(device, dtype)),
            "kl": lambda: distributions.kl_divergence(law, build(name, device, dtype, 1.25)[0]),
        }

    # Each formula is a chain of ops that round to the dtype.
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-4)
    ours, compared = formulas("tpu"), []
    for formula, compute in formulas("cpu").items():
        try:
            expected = compute()
        except (RuntimeError, ValueError):
            # The class lacks the formula, or rounding has taken the points out of its support.
            continue
        torch.testing.assert_close(
            ours[formula](), expected, check_device=False, atol=tolerance, rtol=tolerance
        )
        compared.append(formula)
    if dtype == torch.bfloat16 and not compared:
        pytest.skip("the CPU has none of the formulas in bfloat16")
    assert "log_prob" in compared or dtype == torch.bfloat16
