"""Sizes, values and ops that PyTorch's databases have no samples for."""

import pytest
import torch
import torch.nn.functional as F
from scipy import special
from torch import linalg, nn

from support import assert_matches_cpu, counted, new_programs, with_gradients


@pytest.mark.parametrize("shape", [(2, 300, 300), (140, 270), (270, 140)], ids=str)
def test_lu_of_several_panels(shape):
    assert_matches_cpu(linalg.lu_factor, torch.randn(shape, dtype=torch.float64))


def test_complex_transposed_convolution_is_about_as_exact_as_the_cpus():
    """PyTorch uses three real convolutions, whose results cancel and magnify their rounding."""
    x, weight = (torch.randn(s, dtype=torch.complex64) for s in [(32, 2, 5, 5), (2, 4, 3, 3)])
    exact = F.conv_transpose2d(x.cdouble(), weight.cdouble())
    ours, cpus = (F.conv_transpose2d(x.to(d), weight.to(d)).cpu() for d in ("tpu", "cpu"))
    assert (ours - exact).norm() < 1.5 * (cpus - exact).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
def test_svd_of_a_large_matrix_of_low_rank(dtype):
    a = torch.randn(150, 20, dtype=dtype) @ torch.randn(20, 65, dtype=dtype)
    u, s, vh = (part.cpu() for part in linalg.svd(a.tpu()))
    # This is LAPACK's own bound: a rounding error per row, relative to the largest value.
    limits = {"rtol": 0, "atol": len(a) * torch.finfo(dtype).eps}
    torch.testing.assert_close(s / s[0], linalg.svdvals(a) / s[0], **limits)
    torch.testing.assert_close(u[:, :65] * s @ vh / s[0], a / s[0], **limits)
    for factor in (u, vh):
        torch.testing.assert_close(
            factor @ factor.mH, torch.eye(len(factor), dtype=dtype), **limits
        )


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_spectra_of_very_small_and_large_matrices(scale):
    a = torch.randn(4, 4) * scale
    for spectrum in (linalg.svdvals, linalg.eigvalsh):
        assert_matches_cpu(spectrum, a, rtol=1e-5, atol=1e-5 * scale)


@pytest.mark.parametrize("op", [linalg.det, torch.logdet, lambda a: linalg.solve(a, a[0] + 1)])
def test_gradients_that_reuse_the_factors_in_either_layout(op):
    a = torch.randn(4, 4, dtype=torch.float64) + 4 * torch.eye(4)
    for matrix in (a, a.t()):
        assert_matches_cpu(with_gradients(op), matrix)


def test_failed_factorizations_say_where():
    a = torch.eye(5).repeat(3, 1, 1)
    a[1, 2, 2], a[2, 4, 4] = -1, 0
    assert_matches_cpu(lambda a: (linalg.cholesky_ex(a).info, linalg.inv_ex(a).info), a)
    for factorize in (linalg.cholesky, linalg.inv):
        with pytest.raises(linalg.LinAlgError, match="Batch element"):
            factorize(a.tpu())
    with pytest.raises(linalg.LinAlgError, match="non-finite"):
        linalg.svdvals(a.tpu() / 0).cpu()


@pytest.mark.parametrize("length", [97, 210, 1024])
def test_fft_in_double_precision(length):
    x = torch.randn(2, length, dtype=torch.float64)
    assert_matches_cpu(
        lambda x: (torch.fft.fft(x), torch.fft.irfft(x + 1j, length)), x, rtol=0, atol=1e-11
    )


WIDE = torch.logspace(-6, 2.5, 60, dtype=torch.float64)
SIGNED = torch.cat([-WIDE[:50], WIDE[:50]])
SPECIAL = {
    "bessel_j0": (special.j0, SIGNED),
    "bessel_j1": (special.j1, SIGNED),
    "bessel_y0": (special.y0, WIDE),
    "bessel_y1": (special.y1, WIDE),
    "scaled_modified_bessel_k0": (special.k0e, WIDE),
    "scaled_modified_bessel_k1": (special.k1e, WIDE),
    "i0e": (special.i0e, WIDE * 100),
    "airy_ai": (lambda x: special.airy(x)[0], SIGNED),
    "erfcx": (special.erfcx, WIDE),
    "log_ndtr": (special.log_ndtr, SIGNED * 10),
    "ndtri": (special.ndtri, torch.logspace(-200, -0.01, 60, dtype=torch.float64)),
}


@pytest.mark.parametrize("name", SPECIAL)
def test_special_functions_over_many_magnitudes(name):
    reference, x = SPECIAL[name]
    result = getattr(torch.special, name)(x.tpu()).cpu()
    torch.testing.assert_close(
        result, torch.as_tensor(reference(x.numpy())), rtol=1e-11, atol=1e-13
    )


def test_gamma_functions_of_large_and_negative_arguments():
    a, x = torch.tensor([1e-3, 50, 3000, 3000]), torch.tensor([1e-4, 80, 2950, 3100])
    expected = torch.as_tensor(special.gammaincc(a.double().numpy(), x.double().numpy()))
    torch.testing.assert_close(torch.igammac(a.tpu(), x.tpu()).cpu(), expected.float())
    assert_matches_cpu(lambda x: x.polygamma(2), torch.tensor([-40.3, -9.7, -2, 0]).double())


@pytest.mark.parametrize(
    ("a", "b"), [((40, 8), (4, 8, 12)), ((4, 12, 8), (8, 40)), ((12, 40), (40, 8))], ids=str
)
def test_grouped_mm_with_an_empty_group(a, b):
    ends = torch.tensor([4, 4, 32, 40], dtype=torch.int32)
    product = with_gradients(lambda a, b, ends: F.grouped_mm(a, b, offs=ends))
    assert_matches_cpu(product, torch.randn(a), torch.randn(b), ends)


@pytest.mark.usefixtures("exact_shapes")
def test_grouped_mm_is_one_program_for_any_groups():
    a, b = torch.randn(16, 4).tpu(), torch.randn(2, 4, 4).tpu()
    for split in (3, 11):
        torch.tpu.reset_metrics()
        F.grouped_mm(a, b, offs=torch.tensor([split, 16], dtype=torch.int32).tpu()).cpu()
    assert counted("executions") == counted("cache_hits") == 1


def test_int8_products():
    a, b = torch.randint(-128, 128, (2, 32, 32), dtype=torch.int8)
    assert_matches_cpu(torch._int_mm, a, b)
    assert_matches_cpu(torch._weight_int8pack_mm, a.float(), b, 2.0 ** -torch.arange(32))


# XLA's CPU plugin cannot run these products under the flags for quick compiles.
@pytest.mark.optimized
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_float8_products(dtype):
    def product(a, b, scale):
        return torch._scaled_mm(a.to(dtype), b.to(dtype).t(), scale, scale, out_dtype=torch.float32)

    assert_matches_cpu(product, torch.randn(16, 32), torch.randn(16, 32), torch.tensor(0.5))


def test_a_shape_that_depends_on_values_reads_one_number():
    x = torch.randint(50, (1000,)).tpu()
    for op in (
        torch.nonzero,
        torch.unique,
        torch.bincount,
        torch.repeat_interleave,
        lambda x: x[x > 5],
    ):
        torch.tpu.synchronize()
        torch.tpu.reset_metrics()
        result = op(x)
        assert counted("bytes_to_host") <= 32  # The host reads the size and any input check.
        assert torch.equal(result.cpu(), op(x.cpu()))


def test_routing_to_an_idle_expert():
    def route(tokens, chosen):
        mixed = torch.zeros_like(tokens)
        for expert in range(3):
            (rows,) = torch.where(chosen == expert)
            mixed.index_add_(0, rows, tokens[rows] * expert)
        return mixed

    assert_matches_cpu(with_gradients(route), torch.randn(4, 6), torch.tensor([2, 0, 2, 0]))


@pytest.mark.usefixtures("exact_shapes")
def test_ctc_lengths_are_data():
    log_probs, targets = torch.randn(12, 2, 5).log_softmax(2), torch.randint(1, 5, (2, 4))
    for lengths in ([(12, 9), (4, 2)], [(3, 11), (0, 3)]):
        torch.tpu.reset_metrics()
        loss = with_gradients(
            lambda x, y, lengths=lengths: F.ctc_loss(x, y, *lengths, reduction="sum")
        )
        assert_matches_cpu(loss, log_probs, targets)
    assert new_programs() == 0


def test_the_inference_path_of_an_encoder_with_padding():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [2]])
    with torch.no_grad():
        assert_matches_cpu(lambda x, mask: encoder.eval().to(x.device)(x, None, mask), x, padding)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_divisions_by_a_constant_are_exact(dtype):
    def program(x):
        ramp = torch.linspace(50, 1, 50, dtype=torch.uint8, device=x.device)
        return x.expand(49, -1).mean(0), (x / 123).round(decimals=2), x.histc(49, 0, 49), ramp

    assert_matches_cpu(program, torch.arange(100, dtype=dtype), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(9,), (4, 9), (3, 130), (2, 3, 4)], ids=str)
def test_nearest_with_a_scale_that_leaves_a_size_unchanged(shape):
    assert_matches_cpu(lambda x: F.interpolate(x, scale_factor=1.1), torch.randn(1, 2, *shape))


def test_embedding_bag_scales_by_frequency_as_embedding_does():
    # The CPU's embedding_bag looks up the counts of other rows.
    table, index = torch.randn(5, 3), torch.tensor([[4, 1, 4], [0, 4, 1]])
    bag = with_gradients(lambda w, i: F.embedding_bag(i, w, mode="sum", scale_grad_by_freq=True))
    rows = with_gradients(lambda w, i: F.embedding(i, w, scale_grad_by_freq=True).sum(1))
    torch.testing.assert_close(
        bag(table.tpu(), index.tpu()), rows(table, index), check_device=False
    )


def test_infinities_in_hypot_and_bessel_functions():
    x = torch.tensor([-torch.inf, torch.nan, torch.inf, 0])
    assert_matches_cpu(
        lambda x: (x.hypot(x[:, None]), torch.special.scaled_modified_bessel_k0(x)), x
    )


def test_weight_norm():
    assert_matches_cpu(
        with_gradients(torch._weight_norm), torch.randn(3, 4, 2), torch.rand(3, 1, 1)
    )


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((1, 1), {"padding": 1}),
        ((2, 5), {"padding": 1, "stride": 2}),
        ((4, 9), {"padding": 6, "dilation": 6}),
        ((3, 2), {"padding": (7, 4), "stride": 3, "dilation": (1, 2), "groups": 2}),
        ((1, 1), {"padding": 3, "stride": 4}),
    ],
)
def test_a_convolution_whose_taps_or_results_meet_only_padding(size, options):
    weight = torch.randn(4, 4 // options.get("groups", 1), 3, 3)
    convolve = with_gradients(lambda x, w: F.conv2d(x, w, **options))
    assert_matches_cpu(convolve, torch.randn(2, 4, *size), weight)


def test_complex32_tensors_are_filled_on_the_device():
    def fill(x):
        y = x.to(torch.complex32)
        y[0], y[1:, 1] = 0, 0.1 + 2j
        return torch.cat([z.to(torch.complex64) for z in (y, y.new_ones(1, 2), y.new_zeros(1, 2))])

    assert_matches_cpu(fill, torch.randn(3, 2, dtype=torch.complex64))


def test_a_mask_of_bytes_warns_as_on_the_cpu():
    x = torch.arange(3.0, device="tpu")
    with pytest.warns(UserWarning, match="uint8 is now deprecated"):
        assert x[(x > 0).byte()].tolist() == [1, 2]
