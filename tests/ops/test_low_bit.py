"""Quantization, and products of int8, int4 and float8 operands."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization

from support import assert_matches_cpu, on_both_devices, train_with_sgd, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated")
FLOAT8 = torch.float8_e4m3fn


def quarters(dtype=torch.float32):
    """Half of these lie exactly between two levels of a grid of 0.5."""
    return (torch.arange(-12, 12) / 4).view(2, 12).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fake_quantization_rounds_and_clips_as_the_cpu(dtype):
    def snap(x):
        scale, zero_point = x.new_tensor([0.5, 1]).float(), x.new_tensor([0, 1]).int()
        by_channel = torch.fake_quantize_per_channel_affine(x, scale, zero_point, 0, -4, 3)
        return torch.stack([torch.fake_quantize_per_tensor_affine(x, 0.5, 1, -4, 3), by_channel])

    assert_matches_cpu(with_gradients(snap), quarters(dtype))


def test_a_grid_is_learnt():
    def by_tensor(x, scale, zero_point):
        return torch._fake_quantize_learnable_per_tensor_affine(x, scale, zero_point, -4, 3)

    def by_channel(x, scale, zero_point):
        return torch._fake_quantize_learnable_per_channel_affine(x, scale, zero_point, 0, -4, 3)

    x, scales, zero_points = torch.randn(2, 12), torch.tensor([0.3, 0.2]), torch.tensor([1.0, 0.0])
    assert_matches_cpu(with_gradients(by_tensor), x, scales[:1], zero_points[:1])
    assert_matches_cpu(with_gradients(by_channel), x, scales, zero_points)


def test_observers_calibrate_while_a_model_trains():
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(6, 4), nn.ReLU())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    batch = torch.randn(5, 6)

    def train(model, device):
        train_with_sgd(model, lambda: model(batch.to(device)).square().mean(), steps=2, lr=0.05)
        return model.state_dict()

    torch.testing.assert_close(*on_both_devices(train, quantization.prepare_qat(model)))


def test_a_quantized_tensor_has_the_levels_of_the_cpu():
    def quantize(x):
        scales, zero_points = x.new_tensor([0.5, 1]), x.new_tensor([0, 1]).long()
        both = [
            torch.quantize_per_tensor(x, 0.5, 3, torch.quint8),
            torch.quantize_per_channel(x, scales, zero_points, 0, torch.qint8),
        ]
        both += [both[0].t().contiguous(), both[1].clone()]
        return [(q.int_repr(), q.dequantize(), q.cpu().dequantize()) for q in both]

    assert_matches_cpu(quantize, quarters())


def test_int8_products():
    a, b = torch.randint(-128, 128, (2, 32, 64), dtype=torch.int8)
    assert_matches_cpu(lambda a, b: torch._int_mm(a, b.T), a, b)
    x, scales = torch.randn(3, 64), torch.rand(32) / 100
    assert_matches_cpu(torch._weight_int8pack_mm, x, b, scales)


@pytest.mark.parametrize(("group", "inner_tiles"), [(32, 2), (64, 4), (128, 8)])
def test_an_int4_product_equals_that_of_the_widened_weight(group, inner_tiles):
    levels = torch.randint(16, (16, 256), dtype=torch.uint8)
    x, grid = torch.randn(3, 256).bfloat16(), torch.rand(256 // group, 16, 2).bfloat16()
    pairs = levels[:, ::2] << 4 | levels[:, 1::2]
    packed = torch._convert_weight_to_int4pack(pairs.tpu(), inner_tiles)
    assert packed.nbytes == levels.numel() // 2
    scales, zeros = grid.float().repeat_interleave(group, 0).permute(2, 1, 0)
    weight = ((levels - 8.0) * scales + zeros).bfloat16()
    product = torch._weight_int4pack_mm(x.tpu(), packed, group, grid.tpu())
    torch.testing.assert_close(product.cpu(), (x.float() @ weight.float().T).bfloat16())


def scaled_product(a, b, a_scales, b_scales):
    """Multiplies in float64. Each scale holds for a block, whose size follows from the shapes."""

    def scaled(x, scales):
        for dim in (0, 1):
            scales = scales.repeat_interleave(x.shape[dim] // scales.shape[dim], dim)
        return x.double() * scales

    return (scaled(a, a_scales) @ scaled(b, b_scales)).float()


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((1, 1), (1, 1)), ((4, 1), (1, 256)), ((4, 2), (2, 2)), ((4, 2), (2, 256))],
    ids=["tensor", "rows", "square blocks", "flat blocks"],
)
def test_a_float8_product_applies_its_scales(a_shape, b_shape):
    operands = [torch.randn(4, 256).to(FLOAT8), torch.randn(256, 256).to(FLOAT8).T]
    operands += [torch.rand(a_shape), torch.rand(b_shape)]
    product = torch._scaled_mm(*(x.tpu() for x in operands), out_dtype=torch.float32)
    torch.testing.assert_close(product.cpu(), scaled_product(*operands))


def test_a_float8_product_takes_powers_of_two_for_blocks_of_32():
    a, b = torch.randn(2, 4, 64).to(FLOAT8)
    a_scales, b_scales = 2.0 ** torch.randint(-3, 3, (2, 4, 2))
    recipe = F.ScalingType.BlockWise1x32
    a_bytes, b_bytes = (s.to(torch.float8_e8m0fnu).tpu() for s in (a_scales, b_scales))
    product = F.scaled_mm(
        a.tpu(), b.tpu().T, a_bytes, recipe, b_bytes, recipe, output_dtype=torch.float32
    )
    torch.testing.assert_close(product.cpu(), scaled_product(a, b.T, a_scales, b_scales.T))
