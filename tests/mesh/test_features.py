"""What works on one chip works on a mesh, with the same values."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import strict_plugin
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.tpu import sharding
from torch.utils.checkpoint import checkpoint

from forking import fork
from support import (
    assert_matches_cpu,
    buckets,
    counted,
    hidden,
    mesh_variables,
    new_programs,
    on_both_devices,
    split_small_arrays,
    suite_variables,
    to,
    with_gradients,
)
from tiny_models import tiny_decoder

on_shards = pytest.mark.mesh("data=4", small=True)
MIB = 1 << 20


def draws():
    split_small_arrays()
    torch.manual_seed(1)
    ones = torch.ones(8, 12, device="tpu")
    drawn = {
        "rand": torch.rand(8, 12, device="tpu"),
        "rand of an odd size": torch.rand(3, 4, 5, device="tpu"),
        "rand in bfloat16": torch.rand(8, 12, device="tpu", dtype=torch.bfloat16),
        "rand in float64": torch.rand(12, 3, device="tpu", dtype=torch.float64),
        "randn": torch.randn(64, 64, device="tpu"),
        "randint": torch.randint(1 << 40, (8, 12), device="tpu"),
        "randperm": torch.randperm(16, device="tpu"),
        "multinomial": torch.multinomial(ones, 2),
        "dropout": F.dropout(ones, 0.5),
        "through a view": ones.clone().t()[2:].uniform_(),
    }
    drawn = to("cpu", drawn)
    with buckets("poisoned"):
        drawn["padded"] = F.dropout(torch.ones(4, 11, 6).to("tpu"), 0.5).cpu()
    return drawn, torch.tpu.get_rng_state()


def test_random_draws_are_those_of_one_chip():
    expected = fork(draws, **suite_variables()).value
    found = fork(draws, **suite_variables(), **mesh_variables("data=2,model=2")).value
    assert_close(found, expected, rtol=0, atol=0)


def train(model, device, lengths):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    source, losses = torch.Generator().manual_seed(0), []
    for length in lengths:
        ids = torch.randint(64, (4, length), generator=source).to(device)
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    torch.tpu.synchronize()
    return torch.tensor(losses)


@on_shards
def test_ragged_batches_stop_compiling():
    model, early, late = tiny_decoder(), [19, 22, 25, 21], [17, 24, 29, 20, 23, 31]
    on_mesh = copy.deepcopy(model).to("tpu")
    assert_close(train(on_mesh, "tpu", early), train(model, "cpu", early))
    torch.tpu.reset_metrics()
    assert_close(train(on_mesh, "tpu", late), train(model, "cpu", late))
    assert new_programs() == 0


@on_shards
@pytest.mark.usefixtures("exact_shapes")
def test_a_deeper_model_in_bfloat16_shares_the_programs_of_its_layers():
    shallow, deep = (tiny_decoder(num_hidden_layers=n).bfloat16() for n in (12, 36))
    expected = train(copy.deepcopy(deep), "cpu", [8, 8])
    train(shallow.to("tpu"), "tpu", [8, 8])
    torch.tpu.reset_metrics()
    assert_close(train(deep.to("tpu"), "tpu", [8, 8]), expected, rtol=0, atol=0.01)
    # As on one chip, the only new program is the one that zeroes the optimizer's state.
    assert new_programs() <= 1


def small_network():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 8))


def gradients(forward, x):
    """Returns a function for `on_both_devices`, which gives the result and all gradients."""

    def run(model, device):
        result = forward(model, x.to(device, copy=True).requires_grad_())
        result.float().square().mean().backward()
        return result, [weight.grad for weight in model.parameters()], list(model.buffers())

    return run


@on_shards
def test_checkpointing_draws_the_same_dropout_again():
    model, x = small_network().append(nn.Dropout()).to("tpu"), torch.randn(8, 8)

    def run(forward):
        torch.manual_seed(1)
        model.zero_grad()
        return to("cpu", gradients(forward, x)(model, "tpu"))

    expected = run(nn.Module.__call__)
    assert_close(run(lambda model, x: checkpoint(model, x, use_reentrant=True)), expected)
    assert_close(run(lambda model, x: checkpoint(model, x, use_reentrant=False)), expected)


@on_shards
def test_autocast():
    def forward(model, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return model(x)

    # Small whole numbers keep every product and sum exact in bfloat16.
    model, x = nn.Linear(8, 8, bias=False), torch.randint(-1, 2, (8, 8)).float()
    model.weight.data = torch.randint(-1, 2, (8, 8)).float()
    assert_close(*on_both_devices(gradients(forward, x), model), rtol=0, atol=0)


@on_shards
def test_a_compiled_model_trains_on_split_rows():
    def forward(model, x):
        result = (torch.compile(model, fullgraph=True) if x.is_tpu else model)(x)
        assert not x.is_tpu or sharding(result) == ("data", None)
        return result

    assert_close(*on_both_devices(gradients(forward, torch.randn(8, 8)), small_network()))


@on_shards
def test_a_replayed_step_trains_and_keeps_the_weights_split():
    model, batches = small_network(), torch.randn(4, 8, 8)
    on_mesh, x = copy.deepcopy(model).to("tpu"), torch.zeros(8, 8, device="tpu")

    def step(model, x):
        model(x).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        model.zero_grad()

    graph = torch.tpu.TPUGraph()
    with torch.tpu.graph(graph):
        step(on_mesh, x)
    for batch in batches:
        x.copy_(batch)
        graph.replay()
        step(model, batch)
    assert_close(to("cpu", on_mesh.state_dict()), model.state_dict())
    assert sharding(on_mesh[0].weight) == ("data", None)


REVERSED_SQUARES = """
#here = loc("kernel.py":1:1)
func.func @main(%x: tensor<8x4xf32>) -> tensor<8x4xf32> {
  %y = stablehlo.reverse %x, dims = [0] : tensor<8x4xf32>
  %z = stablehlo.multiply %y, %y : tensor<8x4xf32> loc(#here)
  return %z : tensor<8x4xf32>
}
"""


@on_shards
def test_custom_ops_see_whole_arrays():
    # Importing JAX takes a second, which the other tests' processes are spared.
    from flash_attention import flash_attention

    x = torch.randn(8, 4)
    assert_close(torch.tpu.stablehlo_op(REVERSED_SQUARES)(x.to("tpu")).cpu(), x.flip(0).square())
    heads = list(torch.randn(3, 4, 128, 8))
    expected = F.scaled_dot_product_attention(*heads, is_causal=True)
    assert_close(flash_attention("cpu")(*to("tpu", heads)).cpu(), expected)


@on_shards
def test_batch_norm_sees_the_whole_batch():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 8, 3, stride=2, groups=4),
    )
    assert_close(*on_both_devices(gradients(nn.Module.__call__, torch.randn(4, 3, 12, 12)), model))


@on_shards
def test_an_lstm():
    run = gradients(lambda model, x: model(x)[0], torch.randn(4, 8, 4))
    assert_close(*on_both_devices(run, nn.LSTM(4, 8, batch_first=True)))


@pytest.mark.mesh("data=4")
def test_long_attention():
    def attend(*heads):
        return F.scaled_dot_product_attention(*heads, is_causal=True)

    assert_matches_cpu(with_gradients(attend), *torch.randn(3, 2, 4, 1100, 4), atol=1e-4, rtol=1e-4)


@pytest.mark.mesh("data=4")
def test_a_scan_along_a_split_dimension_takes_linear_time():
    # In quadratic time, this would outlast the limit on the test's process.
    count = 1 << 22
    assert torch.ones(count).to("tpu").cumsum(0).cpu().equal(torch.arange(1.0, count + 1))


@on_shards
def test_a_bad_index_on_any_chip_raises_and_spares_the_table():
    table = torch.arange(32.0).view(8, 4).to("tpu")
    for indices in ([8, 1, 2, 3], [0, 1, 2, 8]):
        with pytest.raises(IndexError, match="index 8"):
            F.embedding(hidden(indices), table).cpu()
        with pytest.raises(IndexError, match="index 8"):
            table.index_fill_(0, hidden(indices), -1)
            torch.tpu.synchronize()
    assert table.flatten().tolist() == list(range(32))


@pytest.mark.mesh("data=4", strict=True)
def test_a_job_goes_on_after_running_out_of_memory():
    x = torch.ones(MIB).to("tpu")
    strict_plugin.numbers().bytes_limit = 3 * MIB // 2
    with pytest.raises(torch.OutOfMemoryError):
        torch.full((MIB,), 2.0, device="tpu").cpu()
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(MIB).to("tpu").cpu()
    assert x.add_(1).sum().item() == 2 * MIB
    assert strict_plugin.numbers().bytes_in_use < 5 * MIB


@pytest.mark.mesh("data=2,model=2", strict=True)
def test_threads_copy_without_blocking():
    def round_trip(seed):
        values = torch.arange(256.0 * 256).view(256, 256) + seed
        on_mesh = values.pin_memory().to("tpu", non_blocking=True)
        on_host = (on_mesh + on_mesh.t()).to("cpu", non_blocking=True)
        torch.tpu.synchronize()
        return on_host.equal(values + values.t())

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(round_trip, range(12)))


def compilations_and_hits():
    x = torch.ones(256, 256).to("tpu")
    assert (x @ x).sum().item() == 256**3
    return counted("compilations"), counted("disk_cache_hits")


def test_the_disk_cache_serves_only_the_same_mesh(tmp_path):
    shapes = ["data=4", "data=4", "data=2", "data=2,model=2"]
    found = [
        fork(compilations_and_hits, TORCH_TPU_CACHE_DIR=tmp_path, **mesh_variables(shape)).value
        for shape in shapes
    ]
    assert found == [(1, 0), (0, 1), (1, 0), (1, 0)]


@pytest.mark.mesh("data=2,model=2", small=True, strict=True)
def test_random_programs_with_injected_failures():
    # Importing this sets up torch.compile, which the other tests' processes are spared.
    import mixed_programs

    mixed_programs.check_all(range(100, 102))
