"""Values at the edges of their dtypes, and arguments of an unusual kind."""

from functools import partial
from math import inf, log, nan

import pytest
import torch
import torch.nn.functional as F

from support import assert_matches_cpu, to, with_gradients

ACTIVATIONS = [
    F.gelu,
    partial(F.gelu, approximate="tanh"),
    F.silu,
    F.mish,
    F.softplus,
    F.logsigmoid,
    F.elu,
    F.hardswish,
    torch.sigmoid,
    torch.tanh,
    torch.erf,
    torch.special.ndtr,
]
FLOAT8 = [
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
    torch.float8_e8m0fnu,
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_activations_and_their_gradients_reach_their_limits(dtype):
    sizes = torch.tensor([5, 8, 16.74, 40, 88, 100, 1e4, 1e9], dtype=dtype)
    assert_matches_cpu(
        lambda x: [with_gradients(f)(x) for f in ACTIVATIONS], torch.cat([sizes, -sizes])
    )


@pytest.mark.optimized
def test_bounded_functions_reach_their_bounds_and_stay_within_them():
    x = torch.linspace(-30, 30, 60001).tpu()
    ranges = [torch.stack(y.aminmax()) for y in (x.erf(), x.tanh(), torch.special.ndtr(x))]
    assert torch.stack(ranges).tolist() == [[-1, 1], [-1, 1], [0, 1]]


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_float8_casts_of_every_bfloat16_and_of_every_float8(dtype):
    def casts(wide, narrow):
        return [x.to(dtype).float() for x in (wide, wide.float() * 1.001)], narrow.float()

    wide = torch.arange(2**16).short().view(torch.bfloat16)
    # Arithmetic takes subnormal numbers for zero.
    wide = wide[~(wide.abs() < torch.finfo().tiny)]
    assert_matches_cpu(casts, wide, torch.arange(256).byte().view(dtype), rtol=0, atol=0)


def test_power_of_two_scales_are_stored_moved_and_compared():
    def moves(scales, rows):
        filled = torch.full((2,), 8.0, dtype=scales.dtype, device=scales.device)
        moved = torch.cat([scales[rows], scales[1:].contiguous(), filled])
        return moved.view(torch.uint8), moved.bfloat16(), scales.isnan(), scales == scales[0]

    scales = torch.tensor([0.25, 3, nan, 1024]).to(torch.float8_e8m0fnu)
    assert_matches_cpu(moves, scales, torch.tensor([3, 0]))


@pytest.mark.parametrize("prepare", [lambda f: f, torch.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("dtype", "eps"), [(torch.float32, 1e-45), (torch.bfloat16, 1e-40), (torch.float64, 1e-320)]
)
def test_a_subnormal_number_still_guards(dtype, eps, prepare):
    def guarded(zero):
        logs = (zero + eps).log(), zero.clamp_min(eps).log(), zero.masked_fill(zero == 0, eps).log()
        return torch.cat([*logs, zero / (zero + eps), F.normalize(zero, dim=0, eps=eps)])

    torch.compiler.reset()
    assert prepare(guarded)(torch.zeros(2, dtype=dtype).tpu()).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_a_subnormal_number_that_changes_still_guards_when_compiled(dtype):
    torch.compiler.reset()
    guarded = torch.compile(lambda x, eps: (x + eps).log())
    for eps in (1e-39, 2e-39, 3e-39):
        found = guarded(torch.zeros(1, dtype=dtype).tpu(), eps).item()
        assert found == pytest.approx(log(eps), abs=1e-9 if dtype == torch.float64 else 3)


def test_a_number_that_is_small_only_for_float32_is_exact_in_float64():
    add = torch.compile(lambda x: x + 1e-40)
    assert add(torch.zeros(1, dtype=torch.float64).tpu()).item() == 1e-40


def normalizations(x):
    return (
        F.layer_norm(x, x.shape[1:], eps=1e-12),
        F.group_norm(x[None], len(x), eps=1e-12)[0],
        F.instance_norm(x[None], eps=1e-12)[0],
        F.batch_norm(x.t(), None, None, training=True, eps=1e-12).t(),
    )


def test_constant_rows_have_no_deviation():
    levels = torch.tensor([25.1, -0.1, 12345.678, 1e30, 3e38])
    x = levels[:, None].repeat(1, 777).tpu()
    (variance, mean), normalized = to("cpu", (torch.var_mean(x, 1), normalizations(x)))
    assert torch.equal(mean, levels) and not variance.any()
    assert not torch.stack(normalized).any()


def test_statistics_of_nearly_constant_rows_and_of_rows_with_an_outlier():
    x = torch.randn(4, 5000) * 1e-3 + torch.tensor([[1000.0], [-25.1], [1], [1]])
    x[2, 0] = x[3, -1] = 1e6
    assert_matches_cpu(lambda x: torch.std_mean(x, 1), x, rtol=1e-5, atol=0)


def test_a_number_as_the_element_to_look_for():
    assert_matches_cpu(
        lambda x: (torch.isin(5, x), torch.isin(5.5, x, invert=True)), torch.tensor([5, 6])
    )


@pytest.mark.parametrize(
    "factory",
    [partial(torch.linspace, 1, 4, 4), partial(torch.logspace, 0, 3, 4), partial(torch.arange, 4)],
    ids=lambda factory: factory.func.__name__,
)
def test_a_factory_keeps_the_shape_of_a_view_with_as_many_elements(factory):
    assert_matches_cpu(lambda x: (factory(out=x[:, 1:]), x), torch.zeros(2, 3))


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("reduction", ["prod", "mean", "amax"])
def test_an_empty_index_changes_nothing(reduction):
    def reduce(x, index):
        return x.index_reduce(0, index, x[:0], reduction, include_self=False)

    assert_matches_cpu(reduce, torch.randn(3, 2).half(), torch.empty(0, dtype=torch.long))


@pytest.mark.parametrize(
    ("loss", "target"),
    [(F.multi_margin_loss, [0, 1, 2]), (F.multilabel_margin_loss, [[0, -1, 0]] * 3)],
    ids=["one label", "several"],
)
def test_margins_between_infinite_scores(loss, target):
    scores = torch.tensor([[-inf, -inf, 2], [inf, inf, 0], [3, -inf, 2.5]])
    assert_matches_cpu(
        with_gradients(partial(loss, reduction="none")), scores, torch.tensor(target)
    )


def test_a_variance_without_degrees_of_freedom_warns():
    with pytest.warns(UserWarning, match="degrees of freedom"):
        assert torch.ones(1, 11, device="tpu").std(0).isnan().all()
