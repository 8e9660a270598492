"""A model that no one chip could hold loads, initializes, trains, saves and resumes."""

import copy

import pytest
import strict_plugin
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from forking import fork
from support import mesh_variables, suite_variables, to
from tiny_models import tiny_decoder

pytestmark = pytest.mark.usefixtures("exact_shapes")
SIZES = {
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 32,
}
CHIPS = 8
# The fullest chip may hold this many times its even share.
IMBALANCE = 1.3


def bytes_of(model):
    return sum(weight.nbytes for weight in model.parameters())


def limit_each_chip_to(count):
    torch.tpu.synchronize()
    strict_plugin.numbers().bytes_limit = count
    strict_plugin.reset_peak()


def assert_peak_is_a_share_of(count):
    torch.tpu.synchronize()
    assert count / CHIPS <= strict_plugin.numbers().fullest_peak_bytes <= IMBALANCE * count / CHIPS


@pytest.mark.mesh("all", strict=True)
@pytest.mark.parametrize("way", ["to", "tpu", "auto"])
def test_loading(way, tmp_path):
    original = tiny_decoder(**SIZES)
    original.save_pretrained(tmp_path)
    limit_each_chip_to(bytes_of(original) // 3)
    if way == "to":
        model = copy.deepcopy(original).to("tpu")
    else:
        model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=way)
    assert_peak_is_a_share_of(bytes_of(original))
    assert all(weight.is_tpu for weight in model.parameters())
    assert_close(to("cpu", model.state_dict()), original.state_dict(), rtol=0, atol=0)


def built_on_meta():
    with torch.device("meta"):
        model = tiny_decoder(**SIZES)
    model.to_empty(device="tpu")
    model.apply(model._init_weights)
    return model


def built_in_place():
    with torch.device("tpu"):
        return tiny_decoder(**SIZES)


@pytest.mark.mesh("all", strict=True)
@pytest.mark.parametrize("build", [built_on_meta, built_in_place])
def test_initializing(build):
    size = bytes_of(tiny_decoder(**SIZES))
    limit_each_chip_to(size // 3)
    model = build()
    assert_peak_is_a_share_of(size)
    # No two chips may have drawn the same numbers.
    parts = model.lm_head.weight.detach().cpu().view(CHIPS, -1)
    assert parts.std().item() == pytest.approx(model.config.initializer_range, rel=0.01)
    assert_close(parts.corrcoef(), torch.eye(CHIPS), rtol=0, atol=0.03)


def start_training(device):
    torch.manual_seed(0)
    model = tiny_decoder(**SIZES).to(device)
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def step(model, optimizer):
    ids = torch.arange(8 * 4).view(8, 4).to(model.device)
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def train_and_save(folder):
    size = bytes_of(tiny_decoder(**SIZES))
    # No chip has room for the weights alone, and with gradients and momentum they are thrice that.
    limit_each_chip_to(size * 9 // 10)
    model, optimizer = start_training("tpu")
    losses = [step(model, optimizer)]
    torch.tpu.synchronize()
    strict_plugin.reset_peak()
    torch.save([model.state_dict(), optimizer.state_dict()], folder / "all.pt")
    model.save_pretrained(folder / "pretrained")
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"weights": weights, "state": state}, checkpoint_id=folder / "dcp")
    assert_peak_is_a_share_of(2 * size)
    assert strict_plugin.numbers().violations == 0
    return losses


def resume(folder, device):
    """Returns the losses of the next two steps, for each kind of checkpoint."""
    model, optimizer = start_training(device)
    weights, state = torch.load(folder / "all.pt", map_location=device)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    from_torch = [step(model, optimizer) for _ in range(2)]

    weights, state = get_state_dict(model, optimizer)
    dcp.load({"weights": weights, "state": state}, checkpoint_id=folder / "dcp")
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    from_dcp = [step(model, optimizer) for _ in range(2)]

    if device == "tpu":
        weight = model.lm_head.weight
        for tensor in (weight, optimizer.state[weight]["momentum_buffer"]):
            assert torch.tpu.sharding(tensor) == ("data", "model")
    return from_torch, from_dcp


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_training_resumes_on_another_mesh_and_on_the_cpu(tmp_path):
    training = start_training("cpu")
    first, *later = (step(*training) for _ in range(3))
    variables = suite_variables() | strict_plugin.VARIABLES
    losses = fork(train_and_save, tmp_path, **variables, **mesh_variables("all")).value
    assert losses == pytest.approx([first], rel=1e-5)

    on_mesh = fork(resume, tmp_path, "tpu", **variables, **mesh_variables("data=2,model=2")).value
    for losses in (*on_mesh, *resume(tmp_path, "cpu")):
        assert losses == pytest.approx(later, rel=1e-5)
    pretrained = AutoModelForCausalLM.from_pretrained(tmp_path / "pretrained")
    assert_close(pretrained.state_dict(), torch.load(tmp_path / "all.pt", "cpu")[0], rtol=0, atol=0)
