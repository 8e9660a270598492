"""`torch.func`, through the layers that the device runs in its own way."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, hessian, jvp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from support import assert_matches_cpu, on_both_devices

# Each layer comes with the shape of a batch.
LAYERS = {
    "attention": (lambda: nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True), (2, 3, 8)),
    "convolution": (lambda: nn.Sequential(nn.Conv2d(2, 2, 3), nn.MaxPool2d(2)), (2, 2, 6, 6)),
    "group norm": (lambda: nn.GroupNorm(2, 4), (2, 4, 3)),
    "RMS norm": (lambda: nn.RMSNorm(4), (2, 4)),
    "log-sigmoid": (lambda: nn.Sequential(nn.Linear(3, 2), nn.LogSigmoid()), (2, 3)),
    "LSTM cell": (lambda: nn.LSTMCell(3, 4), (2, 3)),
    "GRU cell": (lambda: nn.GRUCell(3, 4), (2, 3)),
    "GRU": (lambda: nn.GRU(3, 4, batch_first=True), (2, 3, 3)),
    "LSTM": (lambda: nn.LSTM(3, 4, batch_first=True), (2, 3, 3)),
}


def first(out):
    return out[0] if isinstance(out, tuple) else out


@pytest.mark.parametrize("name", LAYERS)
def test_tangents_match_the_cpu(name):
    build, shape = LAYERS[name]
    x, direction = torch.randn(2, *shape)

    def tangent(layer, device):
        return jvp(lambda x: first(layer(x)), (x.to(device),), (direction.to(device),))

    # The CPU's own fused kernels have no forward derivative.
    def tangent_without_fused_kernels(layer, device):
        if device == "tpu":
            return tangent(layer, device)
        with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False):
            return tangent(layer, device)

    torch.testing.assert_close(*on_both_devices(tangent_without_fused_kernels, build()))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", LAYERS)
def test_per_sample_gradients_match_a_loop_on_the_cpu(name):
    build, shape = LAYERS[name]
    batch = torch.randn(shape)

    def gradients(layer, device):
        def loss(weights, sample):
            return first(functional_call(layer, weights, (sample[None],))).sin().sum()

        weights = {name: weight.detach() for name, weight in layer.named_parameters()}
        if device == "tpu":
            return vmap(grad(loss), in_dims=(None, 0))(weights, batch.tpu())
        each = [grad(loss)(weights, sample) for sample in batch]
        return {name: torch.stack([one[name] for one in each]) for name in weights}

    torch.testing.assert_close(*on_both_devices(gradients, build()))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(
    "function",
    [lambda x: F.max_pool2d(x, 2, 1), lambda x: F.max_pool3d(x, 2, 1), F.glu],
    ids=["max_pool2d", "max_pool3d", "glu"],
)
def test_hessians_match_the_cpu(function):
    assert_matches_cpu(hessian(lambda x: function(x).sin().sum()), torch.randn(1, 2, 3, 4))


def transformed(function, batch):
    """Returns per-sample gradients, a second derivative, and a tangent without `torch.func`."""
    slope = grad(lambda x: function(x).sin().sum())
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(*batch))).tangent
    return (
        vmap(slope, in_dims=1)(batch.transpose(0, 1)),
        jvp(slope, (batch[0],), (batch[1],)),
        tangent,
    )


def test_transforms_pass_through_shard():
    def function(x):
        return (torch.tpu.shard(x, ("data", None)) if x.is_tpu else x).square()

    assert_matches_cpu(lambda batch: transformed(function, batch), torch.randn(2, 4, 3))


def test_transforms_pass_through_a_jax_op():
    from torch_tpu.pallas import jax_op

    op = jax_op(lambda x, row: (row + 1, x * x[row]))

    def function(x):
        return op(x, torch.tensor(1).int().tpu())[1] if x.is_tpu else x * x[1]

    assert_matches_cpu(lambda batch: transformed(function, batch), torch.randn(2, 4, 3))


def test_an_op_that_updates_its_argument_refuses_transforms():
    from torch_tpu.pallas import jax_op

    double = jax_op(lambda x: (2 * x, x.sum()), input_output_aliases={0: 0})
    with pytest.raises(RuntimeError, match="cannot transform an op with input_output_aliases"):
        vmap(double)(torch.ones(2, 3).tpu())
