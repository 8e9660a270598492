"""nn.LSTM, nn.GRU and nn.RNN, which run as loops."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

from support import assert_matches_cpu, buckets, new_programs, on_both_devices, to, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:.*torch.jit")

LAYERS = {
    "lstm": partial(nn.LSTM, 3, 5, batch_first=True),
    "projected": partial(nn.LSTM, 3, 5, proj_size=2, bidirectional=True),
    "gru": partial(nn.GRU, 3, 5),
    "tanh": partial(nn.RNN, 3, 5, num_layers=2),
    "relu": partial(nn.RNN, 3, 5, nonlinearity="relu", bias=False),
}


def outputs_of(layer, x, state=None, lengths=None):
    """Takes `x` as [time, batch, feature], and packs it if there are `lengths`."""
    if lengths is None:
        return tree_leaves(layer(x.transpose(0, 1) if layer.batch_first else x, state))
    packed, last = layer(pack_padded_sequence(x, lengths, enforce_sorted=False), state)
    return tree_leaves([pad_packed_sequence(packed)[0], last])


def loss_of(outputs):
    return sum(output.float().sin().sum() for output in outputs)


def training_step(layer, device, x, state=None, lengths=None):
    """Returns the outputs, and the gradients of the input, the state and the weights."""
    x, state = to(device, (x, state))
    leaves = [t.requires_grad_() for t in tree_leaves([x, state]) if t is not None]
    outputs = outputs_of(layer, x, state, lengths)
    return outputs, torch.autograd.grad(loss_of(outputs), [*leaves, *layer.parameters()])


def some_state(layer, x):
    with torch.no_grad():
        _, *state = outputs_of(layer, x)
    return tuple(state) if len(state) > 1 else state[0]


@pytest.mark.parametrize(
    ("name", "lengths"),
    [("lstm", None), ("projected", [2, 7, 5]), ("gru", None), ("tanh", None), ("relu", [6, 1, 6])],
)
def test_values_and_gradients_with_poison_in_the_padding(name, lengths):
    layer, x = LAYERS[name](), torch.randn(7, 3, 3)
    step = partial(training_step, x=x, state=some_state(layer, x), lengths=lengths)
    with buckets("poisoned"):
        torch.testing.assert_close(*on_both_devices(step, layer))


@pytest.mark.parametrize(
    ("name", "dtype", "autocasts"),
    [("lstm", torch.bfloat16, True), ("gru", torch.half, False)],
)
def test_sixteen_bits_stay_within_a_few_roundings_of_float32(name, dtype, autocasts):
    layer, x = LAYERS[name]().to(dtype), torch.randn(50, 3, 3, dtype=dtype)
    expected = training_step(copy.deepcopy(layer).float(), "cpu", x.float())
    if autocasts:
        layer, x = layer.float(), x.float()
    with buckets("poisoned"), torch.autocast("tpu", enabled=autocasts):
        outputs, grads = training_step(layer.tpu(), "tpu", x)
    assert {t.dtype for t in outputs} == {dtype} and {t.dtype for t in grads} == {x.dtype}
    for actual, exact in zip(tree_leaves([outputs, grads]), tree_leaves(expected), strict=True):
        assert (actual.cpu() - exact).norm() < 2 * torch.finfo(dtype).eps * exact.norm()


@pytest.mark.parametrize("is_packed", [False, True])
def test_lengths_and_batch_sizes_of_one_bucket_share_their_programs(is_packed):
    layer = nn.RNN(3, 6, bias=False) if is_packed else nn.GRU(3, 6, bias=False)

    def run(shapes):
        torch.tpu.reset_metrics()
        for time, batch in shapes:
            lengths = [time - i for i in range(batch)] if is_packed else None
            step = partial(training_step, x=torch.randn(time, batch, 3), lengths=lengths)
            torch.testing.assert_close(*on_both_devices(step, layer))
        return new_programs()

    run([(20, 5), (18, 7), (19, 6), (17, 8)])
    assert run([(21, 6), (18, 5)]) == 0


def test_the_program_does_not_grow_with_the_length():
    layer = LAYERS["lstm"]()
    short, long = (torch.tpu.export_stablehlo(layer, torch.ones(2, n, 3)) for n in (20, 2000))
    assert short.count("\n") == long.count("\n") and long.count("stablehlo.while") == 1


def test_inference_mode_runs_the_loop_too():
    def infer(layer, device):
        with torch.inference_mode():
            output, last = layer(x.to(device))
        return output, last, output.stride()

    x = torch.randn(2, 500, 3)
    torch.testing.assert_close(*on_both_devices(infer, nn.GRU(3, 4, batch_first=True)))


def test_dropout_falls_between_the_layers_and_only_in_training():
    layer, x = nn.RNN(4, 4, 2, nonlinearity="relu", bias=False, dropout=0.5), torch.ones(50, 8, 4)
    for name, weight in layer.named_parameters():
        weight.data = torch.eye(4) * ("_ih_" in name)
    output = layer.tpu()(x.tpu())[0].cpu()
    assert output.unique().tolist() == [0, 2] and abs(output.mean() - 1) < 0.1
    assert layer.eval()(x.tpu())[0].cpu().equal(x)


def test_an_output_may_be_updated_in_place():
    def gradient(layer, device):
        return torch.autograd.grad(layer(x.to(device))[0].relu_().sum(), layer.weight_hh_l0)

    x = torch.randn(4, 2, 3)
    torch.testing.assert_close(*on_both_devices(gradient, nn.RNN(3, 4)))


def test_second_derivatives_with_a_state_that_follows_from_the_weights():
    def penalty_gradients(layer, device):
        weights = list(layer.parameters())
        state = layer(x[:1].to(device))[1]
        loss = loss_of(outputs_of(layer, x.to(device), state, lengths=[1, 2]))
        grads = torch.autograd.grad(loss, weights, create_graph=True)
        return grads, torch.autograd.grad(loss_of(grads), weights)

    x, layer = torch.randn(2, 2, 2), nn.RNN(2, 2, bias=False, bidirectional=True)
    torch.testing.assert_close(*on_both_devices(penalty_gradients, layer))


def test_function_transforms_and_forward_mode():
    def derivatives(layer, device):
        y = x.to(device)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(y, y))[0]).tangent
        jacobian = torch.autograd.functional.jacobian(lambda y: layer(y)[0], y, vectorize=True)
        return tangent, jacobian, torch.func.grad(lambda y: layer(y)[0].sum())(y)

    x = torch.randn(2, 1, 2)
    torch.testing.assert_close(*on_both_devices(derivatives, nn.RNN(2, 2)))


@pytest.mark.parametrize("batch_first", [False, True])
def test_packing_and_unpacking(batch_first):
    def repack(x):
        packed = pack_padded_sequence(x, [4, 2, 2, 1, 1], batch_first)
        padded, lengths = pad_packed_sequence(packed, batch_first, -2.0, total_length=6)
        assert lengths.tolist() == [4, 2, 2, 1, 1] and packed.batch_sizes.tolist() == [5, 3, 1, 1]
        assert padded.stride() == ((6, 30, 3, 1) if batch_first else (30, 6, 3, 1))
        return padded

    assert_matches_cpu(with_gradients(repack), torch.randn(5, 5, 2, 3).bfloat16())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer, x: layer(x[:0]), "sequence length to be larger than 0"),
        (lambda layer, x: layer(pack_padded_sequence(x, [1, 2])), "must be sorted"),
        (lambda layer, x: layer(pack_padded_sequence(x, [2, 0])), "greater than 0"),
        (lambda layer, x: layer(pack_padded_sequence(x[..., :2], [2, 1])), "size|shapes"),
        (lambda layer, x: layer(x, torch.zeros(1, 2, 4)), "not at the same device"),
    ],
)
def test_bad_arguments_raise_the_errors_of_pytorch(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(nn.GRU(3, 4).tpu(), torch.ones(2, 2, 3).tpu())
