"""torchao's low-bit weights. `make test-torchao` installs that package and runs these tests."""

import copy
import gc

import pytest
import torch
from torch import nn

from support import new_programs, train_with_sgd

pytestmark = pytest.mark.whole_lane

WIDTH = 1024
# By configuration: the bits that a weight may take with its scales, and the relative error.
CONFIGURATIONS = {
    "Int8WeightOnlyConfig": (8.1, 0.02),
    "Int8DynamicActivationInt8WeightConfig": (8.1, 0.02),
    "Float8WeightOnlyConfig": (8.1, 0.05),
    "Int4WeightOnlyConfig": (4.3, 0.12),
}


def new_model():
    layers = [nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)]
    return nn.Sequential(*layers).bfloat16().eval()


def quantized(model, name):
    from torchao import quantization

    quantization.quantize_(model, getattr(quantization, name)())
    return model


def relative_error(actual, expected):
    return (actual.cpu().float() - expected.float()).norm() / expected.float().norm()


def allocated():
    gc.collect()
    torch.tpu.synchronize()
    return torch.tpu.memory_allocated()


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", CONFIGURATIONS)
@torch.no_grad()
def test_a_quantized_model_stays_packed_and_close_to_its_original(name, is_compiled):
    original, before = new_model(), allocated()
    model = quantized(copy.deepcopy(original).tpu(), name)
    run = torch.compile(model, fullgraph=True) if is_compiled else model
    bits, error = CONFIGURATIONS[name]
    for rows in (1, 5):
        x = torch.randn(rows, WIDTH).bfloat16()
        assert relative_error(run(x.tpu()), original(x)) < error
    assert allocated() - before < 2 * WIDTH**2 * bits / 8


@pytest.mark.parametrize("name", [name for name in CONFIGURATIONS if "Int4" not in name])
@torch.no_grad()
def test_a_quantized_model_agrees_with_the_cpu(name):
    theirs, x = quantized(new_model(), name), torch.randn(20, WIDTH).bfloat16()
    ours = copy.deepcopy(theirs).tpu()
    assert relative_error(ours(x.tpu()), theirs(x)) < torch.finfo(torch.bfloat16).eps


@pytest.mark.mesh("all")
@pytest.mark.parametrize("name", CONFIGURATIONS)
@torch.no_grad()
def test_a_deep_model_stays_packed_on_a_mesh_while_its_shapes_change(name):
    original, programs = nn.Sequential(*(new_model() for _ in range(4))), []
    before = allocated()
    model = quantized(copy.deepcopy(original).tpu(), name)
    bits, error = CONFIGURATIONS[name]

    def check_each_block(rows):
        inputs, outputs = [torch.randn(rows, WIDTH).bfloat16().tpu()], []
        for block in model:
            outputs.append(block(inputs[-1]))
            inputs.append(inputs[-1] + outputs[-1])
        for block, x, out in zip(original, inputs[:-1], outputs, strict=True):
            assert relative_error(out, block(x.cpu())) < error

    for rows in (17, 21, 19, 23, 18, 22, 20):
        check_each_block(rows)
        programs.append(new_programs())
    assert programs[-1] == programs[3]
    assert allocated() - before < 8 * WIDTH**2 * bits / 8


class LoraOverNf4(nn.Module):
    def __init__(self, weight):
        from torchao.quantization import to_nf4

        super().__init__()
        self.base = to_nf4(weight)
        down = torch.linspace(-1, 1, 8 * WIDTH).sin().view(8, WIDTH) / 32
        self.down = nn.Parameter(down.to(weight))
        self.up = nn.Parameter(weight.new_zeros(WIDTH, 8))

    def forward(self, x):
        from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4

        return linear_nf4(x, self.base) + x @ self.down.T @ self.up.T


def test_lora_trains_over_a_base_of_four_bits():
    weights, x = (torch.randn(2, WIDTH, WIDTH) / 32).bfloat16(), torch.randn(6, WIDTH).bfloat16()

    def losses_on(device):
        model = nn.Sequential(*(LoraOverNf4(weight.to(device)) for weight in weights))
        losses = []

        def compute_loss():
            losses.append(model(x.to(device)).float().square().mean())
            return losses[-1]

        train_with_sgd(model, compute_loss, steps=4, lr=2)
        return model, torch.stack(losses).detach().cpu()

    before = allocated()
    _model, losses = losses_on("tpu")
    assert allocated() - before < weights.numel() * 5 / 8
    assert losses[-1] < 0.98 * losses[0]
    torch.testing.assert_close(losses.bfloat16(), losses_on("cpu")[1].bfloat16())
