"""A compiled function repeats its work on the host at every call, as eager code would."""

import pytest
import torch
from torch._higher_order_ops import while_loop
from torch.utils.checkpoint import checkpoint

from support import OUR_WARNINGS_FAIL, counted, to, with_gradients

pytestmark = pytest.mark.filterwarnings(OUR_WARNINGS_FAIL)


def noise_like(x):
    return torch.rand_like(x, device="cpu").to(x.device)


def results_of(function, device, lengths):
    """Each call gets a device tensor and a CPU tensor. A random draw follows each call."""
    torch.manual_seed(0)
    results = []
    for length in lengths:
        x, host = torch.linspace(1, 2, length).to(device), torch.rand(())
        results.append((function(x, host), host, torch.rand(2)))
    return results


def assert_as_in_eager(function, lengths=(6, 6), wrap=lambda f: f, **options):
    compiled = torch.compile(function, **{"fullgraph": True} | options)
    # assert_close compares the results' devices too.
    torch.testing.assert_close(
        results_of(wrap(compiled), "tpu", lengths), results_of(wrap(function), "tpu", lengths)
    )


def draws_like_an_intermediate(x, host):
    return x + noise_like(x * 2)


def draws_before_and_after_a_device_op(x, host):
    y = x + torch.randn(6).to(x.device)
    return y * noise_like(y) + torch.randn(6).to(x.device)


def draws_and_drops_the_numbers(x, host):
    noise_like(x * 2)
    return x + noise_like(x)


def fills_an_empty_tensor(x, host):
    return x + torch.empty_like(x * 2, device="cpu").normal_().to(x.device)


def draws_from_device_values(x, host):
    return x * torch.bernoulli((x / 3).cpu()).to(x.device)


def writes_to_a_cpu_tensor(x, host):
    host.add_(torch.rand_like(x * 2, device="cpu").sum())
    return x * host


def returns_cpu_tensors(x, host):
    y = x * 2
    return y, torch.ones_like(y, device="cpu") * host, y.sum().cpu()


@pytest.mark.parametrize(
    "function",
    [
        draws_like_an_intermediate,
        draws_before_and_after_a_device_op,
        draws_and_drops_the_numbers,
        fills_an_empty_tensor,
        draws_from_device_values,
        writes_to_a_cpu_tensor,
        returns_cpu_tensors,
    ],
)
def test_host_ops(function):
    assert_as_in_eager(function)


def test_host_ops_on_the_sizes_of_an_intermediate():
    def function(x, host):
        y = x[::2] * 2
        scale, shift = len(y) ** -0.5, len(y) - 100
        noise = torch.rand(y.shape) * scale + shift
        return (y + noise.to(x.device))[torch.randperm(len(y))], host * len(y)

    assert_as_in_eager(function, lengths=(6, 6, 10), dynamic=True)


def test_a_generator_of_the_users():
    def draws(prepare):
        generator, x = torch.Generator().manual_seed(1), torch.ones(6).tpu()
        function = prepare(lambda x: x * 2 + torch.rand(6, generator=generator).to(x.device))
        return function(x), function(x)

    torch.testing.assert_close(draws(torch.compile), draws(lambda f: f))


def test_a_draw_in_a_branch():
    def function(x, host):
        return torch.cond(x.sum() > 8, lambda x: x + noise_like(x), lambda x: -x, (x * 2,)) + 1

    assert_as_in_eager(function, lengths=(6, 2, 6))


def test_a_draw_in_a_loop():
    def function(x, host):
        return while_loop(lambda x: x.sum() < 30, lambda x: (x + noise_like(x),), (x * 2,))[0] + 1

    assert_as_in_eager(function)


def test_a_loop_that_counts_on_the_cpu():
    def function(x, host):
        return while_loop(lambda n, x: n < 3, lambda n, x: (n + 1, x * 2), (host, x + 1))

    assert_as_in_eager(function)


def test_a_branch_with_cpu_constants_and_operands_stays_on_the_device():
    def function(x, host):
        def shift(x):
            return x + torch.arange(6.0).flip(0).to(x.device) * host.to(x.device)

        return torch.cond(x.sum() > 0, shift, lambda x: -x, (x,))

    assert_as_in_eager(function)
    x = torch.ones(6).tpu()
    torch.tpu.synchronize()
    torch.tpu.reset_metrics()
    torch.compile(function)(x, torch.tensor(2.0))
    assert counted("bytes_to_host") == 0


class NoisyGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * noise_like(grad * 2) + torch.rand(grad.shape).to(grad.device)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: NoisyGradient.apply(x * noise_like(x * 2)),
        lambda x: checkpoint(lambda x: x.sin() * noise_like(x * 2), x, use_reentrant=False),
        lambda x: NoisyGradient.apply(checkpoint(torch.sin, x.exp(), use_reentrant=False)),
        lambda x: draws_and_drops_the_numbers(x, None),
    ],
    ids=["backward", "checkpoint", "backward beside a checkpoint", "unused"],
)
def test_draws_in_training(function):
    def step(function):
        return lambda x, host: to("cpu", with_gradients(function)(x))

    assert_as_in_eager(function, wrap=step)


def test_a_print_happens_at_every_call(capfd):
    @torch.compile(fullgraph=True)
    def function(x):
        y = x * 2
        torch.ops.aten._print("halfway")
        return y + 1

    assert [function(torch.ones(1).tpu()).item() for _ in range(2)] == [3, 3]
    assert capfd.readouterr().out.count("halfway") == 2
