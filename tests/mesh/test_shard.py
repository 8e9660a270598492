"""`torch.tpu.shard` and `torch.tpu.shard_module`, with which a user chooses the splits."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.tpu import shard, shard_module, sharding

from support import to
from tiny_models import tiny_decoder

pytestmark = pytest.mark.usefixtures("exact_shapes")
on_two_axes = pytest.mark.mesh("data=2,model=4")


@on_two_axes
def test_a_tensor_is_split_as_asked_and_keeps_its_values():
    values = torch.arange(8.0 * 16).view(8, 16)
    x = values.to("tpu")
    specs = [("data", "model"), ("model", None), (None, ("data", "model")), (None, None)]
    for spec in specs:
        x = shard(x, spec)
        assert sharding(x) == spec and x.cpu().equal(values)

    x = shard(x, ("data", "model"))
    assert sharding(x.t()) == ("model", "data")
    assert sharding(x[:, None]) == ("data", None, "model")
    assert sharding(x * 2) == sharding(torch.zeros_like(x)) == ("data", "model")
    assert sharding(shard(x.t(), ("data", None))) == ("data", None)
    assert sharding(shard(x[:3], ("data", "model"))) == (None, "model")
    assert sharding(shard(x.sum(), ())) == ()


@on_two_axes
def test_a_choice_outlasts_writes_and_overrides_the_default():
    values = torch.randn(256, 256)
    for spec in [(None, None), ("model", "data")]:
        x = shard(values.to("tpu"), spec)
        x.mul_(2)
        assert sharding(x) == spec
        x.copy_(values)
        assert sharding(x) == spec
        x.copy_(values.to("tpu"))
        assert sharding(x) == spec
        x[3] = 0
        assert sharding(x) == spec
        assert x.cpu().equal(values.index_fill(0, torch.tensor(3), 0))


@on_two_axes
def test_bad_specs_are_refused():
    x = torch.ones(8, 8, device="tpu")
    refusals = [
        ("one entry for each of 2 dimensions", ("data",)),
        ("one entry for each of 2 dimensions", "da"),
        ("one entry for each of 2 dimensions", None),
        ("has no axis 'rows'", ("rows", None)),
        ("only one dimension", ("data", "data")),
        ("name of a mesh axis", (0, None)),
        ("name of a mesh axis", (1, None)),
        ("name of a mesh axis", ("data,model", None)),
        ("name of a mesh axis", (("data", None), None)),
    ]
    for message, spec in refusals:
        with pytest.raises(ValueError, match=message):
            shard(x, spec)
    with pytest.raises(ValueError, match="is on cpu"):
        shard(x.cpu(), (None, None))
    with pytest.raises(TypeError, match="expected a tensor"):
        sharding(nn.Linear(1, 1))


def square_of_shards(x):
    return shard(x + 1, ("model", "data")).square()


@on_two_axes
def test_shard_is_differentiable_and_compiles():
    values = torch.arange(64.0).view(8, 8)
    for function in (square_of_shards, torch.compile(square_of_shards, fullgraph=True)):
        x = values.to("tpu").requires_grad_()
        result = function(x)
        (gradient,) = torch.autograd.grad(result.sum(), x)
        assert sharding(result) == sharding(gradient) == ("model", "data")
        assert gradient.cpu().equal(2 * (values + 1))


@on_two_axes
def test_a_compiled_gradient_is_split_as_its_parameter():
    layer = shard_module(nn.Linear(256, 256).to("tpu"), {"weight": (None, "model")})
    torch.compile(layer)(torch.ones(8, 256).to("tpu")).sum().backward()
    assert sharding(layer.weight.grad) == (None, "model")
    assert layer.weight.grad.cpu().unique().tolist() == [8]


def test_a_script_that_shards_runs_without_a_mesh(pytestconfig):
    if pytestconfig.getoption("--mesh"):
        pytest.skip("the suite runs on a mesh")
    x = torch.ones(2, 2, device="tpu", requires_grad=True)
    result = square_of_shards(x)
    result.sum().backward()
    assert sharding(result) == (None, None) and x.grad.tolist() == [[4, 4], [4, 4]]
    model = shard_module(tiny_decoder().to("tpu"))
    assert sharding(model.lm_head.weight) == (None, None)


def shardings_of(model):
    return {name: sharding(weight) for name, weight in model.named_parameters()}


@on_two_axes
def test_patterns_match_the_ends_of_names_and_the_first_counts():
    layers = {name: nn.Linear(8, 8) for name in ("up", "setup", "down")}
    model = nn.Sequential(nn.ModuleDict(layers)).to("tpu")
    before = list(model.parameters())
    plan = {"up.weight": ("data", "model"), "*.up": "colwise", "0.down": "rowwise"}
    assert shard_module(model, plan) is model
    assert shardings_of(model) == {
        "0.up.weight": ("data", "model"),
        "0.up.bias": ("model",),
        "0.setup.weight": (None, None),
        "0.setup.bias": (None,),
        "0.down.weight": (None, "model"),
        "0.down.bias": (None,),
    }
    assert all(new is old for new, old in zip(model.parameters(), before, strict=True))


@on_two_axes
def test_a_bad_plan_changes_nothing():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to("tpu")
    good, before = {"0.weight": ("data", None)}, shardings_of(model)
    refusals = [
        ("no parameter matches", good | {"2.weight": ("data", None)}),
        ("no parameter matches", {"2": "colwise"}),
        ("cannot shard 1.bias", good | {"1": ("data", None)}),
        ("cannot shard 1.weight: the mesh has no axis", good | {"1.weight": ("rows", None)}),
        ("neither a spec nor a style", good | {"1": "data"}),
        ("has no `tp_plan`", None),
    ]
    for message, plan in refusals:
        with pytest.raises(ValueError, match=message):
            shard_module(model, plan)
    assert shardings_of(model) == before
    with pytest.raises(ValueError, match="is on cpu"):
        shard_module(nn.Sequential(nn.Linear(8, 8)), good)


def train(model, ids):
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(model(ids, labels=ids, use_cache=False).loss)
        losses[-1].backward()
        optimizer.step()
    return to("cpu", losses), optimizer.state


@on_two_axes
def test_a_llama_trains_under_its_tp_plan():
    model, ids = tiny_decoder(tie_word_embeddings=True), torch.randint(64, (4, 8))
    expected, _ = train(copy.deepcopy(model), ids)
    shard_module(model.to("tpu"))
    chosen = shardings_of(model)
    assert chosen["model.layers.0.self_attn.q_proj.weight"] == ("model", None)
    assert chosen["model.layers.0.mlp.down_proj.weight"] == (None, "model")
    assert chosen["model.embed_tokens.weight"] == ("model", None)
    assert model.lm_head.weight is model.model.embed_tokens.weight

    losses, states = train(model, ids.to("tpu"))
    assert_close(losses, expected)
    for name, weight in model.named_parameters():
        alike = weight, weight.grad, states[weight]["exp_avg"], states[weight]["exp_avg_sq"]
        assert [sharding(tensor) for tensor in alike] == [chosen[name]] * 4, name
