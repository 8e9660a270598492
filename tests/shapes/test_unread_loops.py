"""Loops whose shapes change in every round, and that read no value until they end."""

import pytest
import torch
from torch import nn

from support import counted, new_programs, on_both_devices


class Mixer(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16))
            for _ in range(depth)
        )

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).softmax(1)
        return x.mean(1, keepdim=True).tanh()


def grow(model, device, rounds=80, window=1000):
    """Appends each output to the input, as nanoGPT's `generate` does."""
    x = torch.linspace(-1, 1, 8 * 3 * 16).view(8, 3, 16).to(device, next(model.parameters()).dtype)
    for _ in range(rounds):
        x = torch.cat([x, model(x[:, -window:])], 1)
    return x


def check_growing(depth, dtype, window, most_programs):
    with torch.no_grad():
        actual, expected = on_both_devices(
            lambda model, device: grow(model, device, window=window), Mixer(depth).to(dtype)
        )
    torch.testing.assert_close(actual, expected, atol=8 * torch.finfo(dtype).eps, rtol=0)
    assert new_programs() <= most_programs
    # Rounds that shared one long program would compile slowly.
    assert counted("executions") >= 20


@pytest.mark.alone
@pytest.mark.parametrize(
    ("depth", "dtype", "window", "most_programs"),
    [(1, torch.float32, 1000, 8), (3, torch.bfloat16, 30, 14), (24, torch.bfloat16, 1000, 14)],
)
def test_rounds_share_a_few_small_programs(depth, dtype, window, most_programs):
    check_growing(depth, dtype, window, most_programs)


@pytest.mark.mesh("all", small=True)
def test_rounds_share_programs_on_a_mesh():
    check_growing(3, torch.bfloat16, 1000, 14)


@pytest.mark.alone
def test_gradients_through_all_rounds():
    def gradients(model, device):
        grow(model, device, rounds=12).square().mean().backward()
        return [weight.grad for weight in model.parameters()]

    torch.testing.assert_close(*on_both_devices(gradients, Mixer(2)))


@pytest.mark.alone
@torch.no_grad()
def test_a_head_on_five_levels_of_features_is_one_program():
    head = Mixer(4).tpu()
    levels = [torch.randn(2, length, 16).tpu() for length in (80, 40, 20, 10, 5)]
    torch.cat([head(level) for level in levels]).cpu()
    assert counted("executions") == 1
