"""StableHLO export, and PyTorch's other ways to capture and transform functions."""

import re

import jax
import numpy as np
import pytest
import torch
from jax.extend.backend import get_backend, get_compile_options
from torch import func, nn

from support import assert_matches_cpu

jax.config.update("jax_platforms", "cpu")
GENERATOR = torch.Generator()


def network():
    torch.manual_seed(0)
    layers = nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.GELU(), nn.Dropout(), nn.Linear(6, 3)
    return nn.Sequential(*layers).eval()


def run_in_jax(model, x):
    text = torch.tpu.export_stablehlo(model, (x,))
    tensors = model.state_dict() | {"args.0": x}
    names = re.findall(r'torch.name = "(.*?)"', text)
    assert sorted(names) == sorted(tensors)

    backend = get_backend("cpu")
    executable = backend.compile_and_load(text, backend.devices()[:1], get_compile_options(1, 1))
    with jax.enable_x64(True):
        inputs = [jax.device_put(tensors[name].numpy().copy()) for name in names]
        return [torch.tensor(np.asarray(result)) for result in executable.execute(inputs)]


def test_jax_runs_an_exported_model():
    model, x = network(), torch.randn(5, 2, 8)
    torch.testing.assert_close(run_in_jax(model, x), [model(x)])


def test_an_export_returns_the_buffers_that_it_updates():
    model, x = nn.BatchNorm1d(2), torch.randn(5, 2)
    torch.testing.assert_close(run_in_jax(model, x), [model(x), *model.buffers()])


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (nn.Dropout(), "random numbers"),
        (lambda x: x + torch.rand(2).to(x.device), "random numbers on the CPU"),
        (
            lambda x: x + torch.rand(2, generator=GENERATOR).to(x.device),
            "random numbers on the CPU",
        ),
        (lambda x: x * x.sum().item(), "reads a value"),
        (torch.nonzero, "depends on values"),
        (torch.linalg.eig, "linalg_eig"),
    ],
)
def test_what_cannot_be_exported_says_why(function, cause):
    with pytest.raises(RuntimeError, match=f"cannot export.*{cause}"):
        torch.tpu.export_stablehlo(function, (torch.ones(2, 2),))


def test_a_draw_that_goes_unused_does_not_stop_an_export():
    def with_layer_drop(x, training=False):
        is_dropped = torch.rand([]) < 0.5
        return x if training and is_dropped else x.exp()

    assert "stablehlo.exponential" in torch.tpu.export_stablehlo(with_layer_drop, torch.ones(2))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "capture",
    [
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.jit.trace(model, x),
        lambda model, x: torch.jit.script(model),
    ],
    ids=["export", "trace", "script"],
)
def test_captured_modules_run(capture):
    def run(x):
        captured = capture(network().to(x.device), x)
        # TorchScript optimizes a graph only after a few profiling runs.
        return [captured(x + shift) for shift in range(3)]

    assert_matches_cpu(run, torch.randn(5, 2, 8))


def test_function_transforms():
    def loss(weight, x):
        return (x @ weight).tanh().square().sum()

    def transformed(weight, batch):
        per_sample = func.vmap(func.grad(loss), (None, 0))(weight, batch)
        slope = func.jvp(lambda w: loss(w, batch) + w.abs().sum(), (weight,), (weight.cos(),))
        return per_sample, slope, func.hessian(loss)(weight, batch[0])

    assert_matches_cpu(transformed, torch.randn(3, 2), torch.randn(4, 3))


def test_an_odd_name_stays_text():
    model = torch.nn.Sequential()
    model.add_module('a "b"\\\nд', torch.nn.Linear(2, 2, bias=False))
    text, x = torch.tpu.export_stablehlo(model, [torch.ones(1, 2)]), torch.ones(1, 2)
    assert r'"a \"b\"\\\0Aд.weight"' in text
    result = torch.tpu.stablehlo_op(text)(model[0].weight.detach().tpu(), x.tpu())
    torch.testing.assert_close(result.cpu(), model(x))
