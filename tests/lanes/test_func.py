"""Each transform through each op that the device runs in its own way, wherever the CPU has it.

`make test-tensors` runs these tests.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jvp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = [pytest.mark.whole_lane, pytest.mark.filterwarnings("ignore::UserWarning")]

attend = F.scaled_dot_product_attention


def fixed(like, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(like.device)


def indices(like, values):
    return torch.tensor(values).to(like.device)


def layer(module):
    def call(x):
        weights = {name: fixed(x, *weight.shape) for name, weight in module.named_parameters()}
        out = functional_call(module, weights, (x,))
        return out[0] if isinstance(out, tuple) else out

    return call


def bag(mode):
    return lambda x: F.embedding_bag(indices(x, [[0, 2], [2, 1]]), x, mode=mode)


def weighted_bag(x):
    rows = indices(x, [[0, 2], [2, 1]])
    return F.embedding_bag(rows, fixed(x, 4, 3), mode="sum", per_sample_weights=x)


def ctc(x):
    return F.ctc_loss(x.log_softmax(2), indices(x, [[1, 2]]), indices(x, [4]), indices(x, [2]))


# Each function comes with the shape of a sample.
FUNCTIONS = {
    "causal attention": (lambda x: attend(x, x, x, is_causal=True), (1, 2, 3, 4)),
    "attention of rank 3": (lambda x: attend(x, x, x), (2, 3, 4)),
    "grouped heads": (lambda x: attend(x, x[:, :1], x[:, :1], enable_gqa=True), (1, 2, 3, 4)),
    "attention bias": (lambda x: attend(*[fixed(x, 1, 2, 3, 4)] * 3, attn_mask=x), (3, 3)),
    "RNN": (layer(nn.RNN(3, 4, bidirectional=True)), (3, 2, 3)),
    "projecting LSTM": (layer(nn.LSTM(3, 4, proj_size=2)), (3, 2, 3)),
    "GRU cell": (layer(nn.GRUCell(3, 4)), (2, 3)),
    "LSTM cell": (layer(nn.LSTMCell(3, 4)), (2, 3)),
    "layer norm": (lambda x: F.layer_norm(x, (3,), x[0], x[1]), (4, 3)),
    "RMS norm": (lambda x: F.rms_norm(x, (3,), x[0]), (4, 3)),
    "batch norm": (lambda x: F.batch_norm(x, None, None, x[0], x[1], training=True), (4, 3)),
    "instance norm": (F.instance_norm, (2, 2, 3)),
    "group norm": (lambda x: F.group_norm(x, 2, x[0, :, 0]), (2, 4, 3)),
    "weight norm": (lambda x: torch._weight_norm(x, 2 * x[:, :1]), (4, 3)),
    # With this probability the ops draw, but drop nothing.
    "dropout": (lambda x: F.dropout(x, 1e-9), (4, 3)),
    "channel dropout": (lambda x: F.dropout2d(x, 1e-9), (1, 2, 4, 3)),
    "embedding": (lambda x: F.embedding(indices(x, [0, 2, 2]), x), (4, 3)),
    **{f"{mode} of a bag": (bag(mode), (4, 3)) for mode in ("sum", "mean", "max")},
    "weighted bag": (weighted_bag, (2, 2)),
    "grouped_mm": (
        lambda x: torch._grouped_mm(x, fixed(x, 2, 4, 4), indices(x, [1, 4]).int()),
        (4, 4),
    ),
    "CTC": (ctc, (4, 1, 3)),
    "convolution": (lambda x: F.conv2d(x, x[:, :, :2, :2], x[0, 0, 0, :1]), (1, 2, 4, 4)),
    "transposed convolution": (lambda x: F.conv_transpose1d(x, x[:, :, :2]), (2, 2, 4)),
    "max pool": (lambda x: F.max_pool1d(x, 2), (1, 2, 4)),
    "adaptive max pool": (lambda x: F.adaptive_max_pool2d(x, 2), (1, 4, 4)),
    "GLU": (F.glu, (2, 4)),
    "mask": (lambda x: x[indices(x, [True, False, True])], (3, 2)),
    "long cat": (lambda x: torch.cat([x * k for k in range(40)]) / 40, (2,)),
    "trip to the host": (lambda x: x.cpu().sin().to(x.device), (3,)),
    "sparse product": (lambda x: torch.sparse.mm(fixed(x, 3, 3).relu().to_sparse(), x), (3, 2)),
    "fake quantization": (lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -9, 9), (3,)),
    "shard": (lambda x: (torch.tpu.shard(x, ("data", None)) if x.is_tpu else x).sin(), (2, 3)),
}


def loss_of(function):
    return lambda x: function(x).sin().sum()


def dual_tangent(function, batch):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(*batch))).tangent


def backward_through_vmap(function, batch):
    losses = vmap(loss_of(function), randomness="same")(batch.requires_grad_())
    return torch.autograd.grad(losses.sum(), batch)


def vectorized_jacobian(function, batch):
    return torch.autograd.functional.jacobian(function, batch[0], vectorize=True)


# Each takes a function and a batch of two samples.
TRANSFORMS = {
    "vmap": lambda f, batch: vmap(f, randomness="different")(batch),
    "grad": lambda f, batch: grad(loss_of(f))(batch[0]),
    "jvp": lambda f, batch: jvp(f, (batch[0],), (batch[1],)),
    "per-sample gradients": lambda f, batch: vmap(grad(loss_of(f)), randomness="same")(batch),
    "jvp of grad": lambda f, batch: jvp(grad(loss_of(f)), (batch[0],), (batch[1],)),
    "dual tensors": dual_tangent,
    "backward through vmap": backward_through_vmap,
    "vectorized jacobian": vectorized_jacobian,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_transform_matches_the_cpu(name, transform):
    function, shape = FUNCTIONS[name]
    batch = torch.randn(2, *shape)
    # The CPU's own fused kernels have no forward derivative.
    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False):
        try:
            expected = TRANSFORMS[transform](function, batch.clone())
        except RuntimeError as error:
            assert transform != "grad"
            pytest.skip(f"the CPU lacks it too: {error}")
    found = TRANSFORMS[transform](function, batch.tpu())
    torch.testing.assert_close(found, expected, check_device=False, atol=1e-4, rtol=1e-4)
