"""Products and padding in dtypes of fewer than 32 bits."""

import pytest
import torch
import torch.nn.functional as F
from functions import FUNCTIONS
from torch import nn
from torch.utils.checkpoint import checkpoint

from support import assert_matches_cpu, buckets, on_both_devices, to, with_gradients


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8], ids=str)
def test_a_product_of_an_operand_that_was_computed_from_a_transpose(dtype):
    multiply = torch._int_mm if dtype == torch.int8 else torch.matmul

    def product(a, b):
        return multiply(a.t().contiguous().relu(), b)

    assert_matches_cpu(product, *torch.randint(-2, 3, (2, 128, 64)).to(dtype))


def assert_close_in_16_bits(actual, expected, dtype):
    """A sum may round the other way, and the ops that follow pass the difference on."""
    for got, wanted in zip(actual, expected, strict=True):
        scale = wanted.abs().max().item()
        torch.testing.assert_close(got, wanted, rtol=0, atol=4 * torch.finfo(dtype).eps * scale)


def by_its_last_bit(x):
    return x * (x.detach().view(torch.int16) & 1)


@pytest.mark.parametrize(
    "function", [*FUNCTIONS.values(), by_its_last_bit], ids=[*FUNCTIONS, "bits"]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_poison_in_16_bit_padding_reaches_no_result(dtype, function):
    def result_and_gradient(x):
        y, (gradient,) = with_gradients(function)(x)
        return to("cpu", [y, gradient])

    # No two elements are equal, since a sort may put equal elements in any order.
    x = (torch.randperm(126).view(3, 7, 6) / 32 - 2).to(dtype)
    with buckets("poisoned"):
        padded = result_and_gradient(x.tpu())
    assert_close_in_16_bits(padded, result_and_gradient(x), dtype)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.norm = nn.Conv1d(32, 32, 3, padding=1), nn.LayerNorm(32)
        self.project = nn.Linear(32, 32)

    def attend(self, x):
        heads = self.project(self.norm(x))[:, None]
        return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)[:, 0]

    def forward(self, x):
        return checkpoint(self.attend, self.mix(x.mT).mT, use_reentrant=False)


@pytest.mark.parametrize(
    ("dtype", "autocasts", "compiles"),
    [
        (torch.bfloat16, True, False),
        (torch.bfloat16, False, True),
        (torch.bfloat16, True, True),
        (torch.bfloat16, False, False),
        (torch.float16, True, True),
        (torch.float16, False, False),
    ],
    ids=str,
)
def test_gradients_accumulate_over_ragged_batches_in_16_bits(dtype, autocasts, compiles):
    stored = torch.float32 if autocasts else dtype
    block = Block().to(stored)
    batches = [torch.randn(2, length, 32).to(stored) for length in (37, 51, 45, 58)]

    def gradients(model, device):
        forward = torch.compile(model) if compiles and device == "tpu" else model
        for batch in batches:
            with torch.autocast(device, dtype, enabled=autocasts):
                y = forward(batch.to(device))
            y.float().square().mean().backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_close_in_16_bits(*on_both_devices(gradients, block), dtype)
