"""What a mesh of eight H100s would send, by XLA's compiler. An H100 is a GPU, and not a TPU."""

import importlib
import sys
from pathlib import Path

import pytest
import torch
import tpu_compiler
from transformers import LlamaConfig

from forking import fork
from support import mesh_variables

CONFIG = LlamaConfig(
    vocab_size=4096,
    hidden_size=1024,
    intermediate_size=2048,
    num_hidden_layers=1,
    num_attention_heads=8,
    num_key_value_heads=8,
)


@pytest.fixture
def mesh_traffic(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("mesh_traffic")


def with_the_plugin(function, arguments):
    sys.path.append(str(tpu_compiler.CUDA_PACKAGES))
    # If JAX has been imported, its own package of that name hides the folder.
    sys.modules.pop("jax_plugins", None)
    return function(*arguments)


def on_eight_chips(function, *arguments):
    if obstacle := tpu_compiler.h100_obstacle():
        pytest.skip(obstacle)
    return fork(with_the_plugin, function, arguments, **mesh_variables("all")).value


def plan_a_layer():
    with torch.tpu.plan("h100") as plan:
        layer = torch.nn.Linear(1024, 1024, bias=False, device="tpu")
        layer(torch.empty(64, 1024, device="tpu").fill_(2)).square().sum().backward()
    return plan.to_dict(), str(plan)


def test_a_plan_reports_one_gather_and_one_reduce_scatter_of_a_weight():
    plan, printed = on_eight_chips(plan_a_layer)
    weight_bytes = 4 << 20
    assert plan["weight_bytes"] == weight_bytes / 8 and plan["flops"] == 4 * 64 * 1024**2 / 8
    assert plan["sent_bytes"] == pytest.approx(2 * weight_bytes * 7 / 8, rel=0.01)
    assert {kind["op"] for kind in plan["collectives"][:2]} == {"all-gather", "reduce-scatter"}
    assert "Sent to other chips in a step: 7.00 MiB" in printed


@pytest.mark.whole_lane
def test_a_training_step_sends_no_more_than_textbook_fsdp(mesh_traffic):
    exchanges, textbook = on_eight_chips(mesh_traffic.training_step, CONFIG, 8, 16)
    assert 0.5 * textbook <= mesh_traffic.sent_bytes(exchanges) <= 1.2 * textbook


@pytest.mark.parametrize(
    ("batch", "cache"),
    [
        (1, "static"),
        pytest.param(1, "dynamic", marks=pytest.mark.whole_lane),
        pytest.param(8, "static", marks=pytest.mark.whole_lane),
        pytest.param(8, "dynamic", marks=pytest.mark.whole_lane),
    ],
)
def test_a_decoded_token_sends_no_weight_and_no_cache(mesh_traffic, batch, cache):
    exchanges = on_eight_chips(mesh_traffic.decoded_token, CONFIG, batch, 64, cache)
    assert mesh_traffic.more_than_activations(exchanges, CONFIG, batch) == []
