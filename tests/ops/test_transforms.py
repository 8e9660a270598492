"""`torch.func`, through the layers that the device runs in its own way."""

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, jvp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from support import on_both_devices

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
