"""How tensors are split when the user says nothing."""

import copy

import pytest
import strict_plugin
import torch
from torch import nn
from torch.testing import assert_close
from torch.tpu import sharding
from transformers import DynamicCache

from support import assert_matches_cpu, to
from tiny_models import tiny_decoder

pytestmark = pytest.mark.usefixtures("exact_shapes")
# Every matrix of this model is large enough to be split.
WIDE = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 32,
}


@pytest.mark.mesh("data=4")
def test_large_tensors_are_split_however_they_are_made():
    values = torch.randn(256, 128)
    for large in (values.to("tpu"), torch.zeros(256, 128, device="tpu"), values.tpu().bfloat16()):
        assert sharding(large) == ("data", None)
    for small in (values[:255].to("tpu"), torch.zeros(255, 128, device="tpu")):
        assert sharding(small) == (None, None)


@pytest.mark.mesh("data=4")
def test_training_splits_weights_gradients_state_and_rows():
    model, ids = tiny_decoder(**WIDE).to("tpu"), torch.randint(512, (8, 16)).to("tpu")
    optimizer = torch.optim.AdamW(model.parameters())
    output = model(ids, labels=ids, use_cache=False)
    output.loss.backward()
    optimizer.step()
    assert sharding(output.logits) == ("data", None, None)
    for name, weight in model.named_parameters():
        state = optimizer.state[weight]
        found = {sharding(x) for x in (weight, weight.grad, state["exp_avg"], state["exp_avg_sq"])}
        assert found == {("data", None) if weight.dim() == 2 else (None,)}, name


@pytest.mark.mesh("data=4")
def test_decoding_moves_no_weight_and_splits_the_cache():
    model, prompt = tiny_decoder(**WIDE, initializer_range=0.2), torch.randint(512, (1, 256))

    def decode(model, device):
        cache, token = DynamicCache(), prompt[:, :1].to(device)
        # The prompt's many rows are split, so the first token moves the cache once.
        for ids in (prompt.to(device), token):
            model(ids, cache=cache).logits.cpu()
        with torch.tpu.explain() as report:
            logits = model(token, cache=cache).logits.cpu()
        return logits, cache, report

    with torch.no_grad():
        expected, _, _ = decode(model, "cpu")
        logits, cache, report = decode(model.to("tpu"), "tpu")
    assert_close(logits, expected, rtol=1e-4, atol=1e-4)
    kinds = {entry.kind for entry in report.entries}
    assert "sharding" in kinds and "resharding" not in kinds, str(report)
    for layer in cache.layers:
        assert sharding(layer.keys) == sharding(layer.values) == (None, "data", None, None)


def product_and_gradients(rows, weight):
    product = nn.functional.linear(rows.requires_grad_(), weight.requires_grad_())
    return product, torch.autograd.grad(product, (rows, weight), product.detach())


@pytest.mark.mesh("data=6")
def test_sizes_that_the_chips_do_not_divide():
    splits = {
        (258, 128): ("data", None),
        (257, 132): (None, "data"),
        (256, 129): ("data", "data"),
        (257, 131): (None, None),
    }
    for shape, expected in splits.items():
        weight = torch.randint(-2, 3, shape).float()
        assert sharding(weight.to("tpu")) == expected
        rows = torch.randint(-2, 3, (5, shape[1])).float()
        assert_matches_cpu(product_and_gradients, rows, weight, rtol=0, atol=0)


@pytest.mark.mesh("data=3", small=True)
def test_a_model_trains_and_generates_on_three_chips():
    model, ids = tiny_decoder(initializer_range=0.2), torch.randint(64, (3, 7))

    def run(model, ids):
        model(ids, labels=ids).loss.backward()
        tokens = model.generate(ids[:1], max_new_tokens=2, do_sample=False)
        return to("cpu", (tokens, [weight.grad for weight in model.parameters()]))

    assert_close(run(copy.deepcopy(model).to("tpu"), ids.to("tpu")), run(model, ids))


@pytest.mark.mesh("data=4", strict=True)
def test_a_few_rows_are_read_without_gathering_the_tensor():
    values = torch.randn(1024, 512)
    x = values.to("tpu")
    torch.tpu.synchronize()
    strict_plugin.reset_peak()
    for rows in (5, slice(2), slice(510, 514), torch.tensor([900, 3])):
        assert x[rows].cpu().equal(values[rows])
    assert strict_plugin.numbers().fullest_peak_bytes < x.nbytes // 2


UPDATES = [
    lambda x, other: x.add_(other, alpha=2),
    lambda x, other: x.t().sub_(other.t()),
    lambda x, other: x.view(-1).mul_(2),
    lambda x, other: x.t().clamp_(-5, 5),
    lambda x, other: x[200].zero_(),
    lambda x, other: x[:, 7].fill_(1),
    lambda x, other: x.index_copy_(0, torch.tensor([300, 2]).to(x.device), x.new_ones(2, 512)),
    lambda x, other: torch._foreach_mul_([x], 3),
]


@pytest.mark.mesh("data=4", strict=True)
def test_updates_in_place_keep_their_sharding_and_their_buffers():
    expected, other = torch.randint(9, (2, 512, 512)).float().unbind()
    x, other_on_mesh = to("tpu", (expected, other))
    numbers = strict_plugin.numbers()
    for position, update in enumerate(UPDATES):
        torch.tpu.synchronize()
        strict_plugin.reset_peak()
        before = numbers.fullest_bytes_in_use
        update(x, other_on_mesh)
        torch.tpu.synchronize()
        assert numbers.fullest_peak_bytes - before < x.nbytes // 4 // 2, position
        assert sharding(x) == ("data", None), position
        update(expected, other)
    assert x.cpu().equal(expected)
