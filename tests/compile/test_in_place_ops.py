"""StableHLO and Pallas ops that update their arguments."""

from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
import torch
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from support import OUR_WARNINGS_FAIL, buckets, counted, hidden, mode
from torch_tpu.pallas import jax_op

pytestmark = pytest.mark.filterwarnings(OUR_WARNINGS_FAIL)
both_ways = pytest.mark.parametrize(
    "prepare", [lambda f: f, torch.compile(fullgraph=True)], ids=["eager", "compiled"]
)

SET_ROW = """
func.func @main(%row: tensor<1x256xf32>, %cache: tensor<512x256xf32>, %at: tensor<i32>)
    -> (tensor<512x256xf32>, tensor<1x256xf32>) {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %new = stablehlo.dynamic_update_slice %cache, %row, %at, %zero
      : (tensor<512x256xf32>, tensor<1x256xf32>, tensor<i32>, tensor<i32>) -> tensor<512x256xf32>
  %twice = stablehlo.add %row, %row : tensor<1x256xf32>
  return %new, %twice : tensor<512x256xf32>, tensor<1x256xf32>
}
"""


def set_row_in_pallas(row, cache, at):
    def kernel(_at, row, _cache, out):
        out[...] = row[...]

    blocks = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(1,),
        in_specs=[pl.BlockSpec(row.shape, lambda *_: (0, 0)), pl.BlockSpec(memory_space=pl.ANY)],
        out_specs=pl.BlockSpec(row.shape, lambda _, at: (at[0], 0)),
    )
    result = jax.ShapeDtypeStruct(cache.shape, cache.dtype)
    call = pl.pallas_call(kernel, result, grid_spec=blocks, input_output_aliases={2: 0})
    return call(at[None], row, cache), 2 * row


SETTERS = {
    "stablehlo": torch.tpu.stablehlo_op(SET_ROW, input_output_aliases={1: 0}),
    "jax": jax_op(
        lambda row, cache, at: (cache.at[at].set(row[0]), 2 * row), input_output_aliases={1: 0}
    ),
    "pallas": jax_op(set_row_in_pallas, input_output_aliases={1: 0}),
}
swap = jax_op(lambda x, y: (x, y), input_output_aliases={1: 0, 0: 1})
add_to = jax_op(lambda x, y: x + y, input_output_aliases={0: 0})


def position(index):
    return torch.tensor(index, dtype=torch.int32).tpu()


@both_ways
@pytest.mark.parametrize("kind", SETTERS)
@pytest.mark.usefixtures("exact_shapes", "no_garbage")
def test_a_cache_is_updated_without_a_second_buffer(kind, prepare):
    set_row = SETTERS[kind]
    step = prepare(lambda row, cache, at: set_row(row + 1, cache, at).sum())
    cache, row = torch.zeros(512, 256).tpu(), torch.ones(1, 256).tpu()
    view = cache[:4, 0]
    torch.tpu.synchronize()
    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_reserved()
    assert [step(row * at, cache, position(at)).item() for at in (1, 3)] == [1024, 2048]
    assert torch.tpu.max_memory_reserved() - before < cache.nbytes / 4
    assert view.tolist() == [0, 2, 0, 4]


@pytest.mark.usefixtures("no_garbage")
def test_a_replay_and_a_cut_after_every_op_update_in_place_too():
    cache, row, at = torch.zeros(512, 256).tpu(), torch.ones(1, 256).tpu(), position(0)
    with torch.tpu.graph(graph := torch.tpu.TPUGraph()):
        SETTERS["stablehlo"](row, cache, at)
    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_reserved()
    at.copy_(torch.tensor(2))
    graph.replay()
    with mode("per_op"):
        SETTERS["stablehlo"](row * 3, cache, position(1))
    assert cache[:3, 0].tolist() == [0, 3, 1]
    assert torch.tpu.max_memory_reserved() - before < cache.nbytes / 4


@both_ways
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_views_and_aliases_are_updated_and_clones_are_not(dtype, prepare):
    def update(x, swap, add_to):
        before = x.clone()
        swap(x[0], x[2])
        add_to(x.t()[1], x[1])
        add_to(x, x)
        return before

    def swap_on_cpu(x, y):
        x[:], y[:] = y.clone(), x.clone()

    x = torch.arange(9).view(3, 3).to(dtype)
    on_device = x.tpu()
    with buckets("poisoned"):
        before = prepare(lambda x: update(x, swap, add_to))(on_device).cpu()
    assert torch.equal(before, update(x, swap_on_cpu, lambda x, y: x.add_(y.clone())))
    assert torch.equal(on_device.cpu(), x)


@pytest.mark.usefixtures("exact_shapes")
def test_an_update_returns_nothing_and_fuses_with_its_neighbours():
    x = torch.ones(2).tpu()
    assert add_to(x, x * 2) is None
    assert (x + 1).tolist() == [4, 4] and counted("executions") == 1


def test_threads_share_an_op():
    def count_to(total):
        x = torch.zeros(2).tpu()
        for _ in range(total):
            add_to(x, torch.ones(2).tpu())
        return x[0].item()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(count_to, [1, 2, 3])) == [1, 2, 3]


@pytest.mark.mesh("all")
def test_a_split_cache_is_updated_and_stays_split():
    cache = torch.zeros(512, 256).tpu()
    split = torch.tpu.sharding(cache)
    SETTERS["pallas"](torch.ones(1, 256).tpu(), cache, position(300))
    assert cache.cpu().nonzero()[:, 0].tolist() == [300] * 256
    assert torch.tpu.sharding(cache) == split == ("data", None)


def test_an_update_that_follows_from_a_bad_index_is_left_undone():
    cache = torch.zeros(512, 256).tpu()
    row = torch.ones(2, 256).tpu()[hidden([5])]
    with pytest.raises(IndexError):
        SETTERS["stablehlo"](row, cache, position(1)).cpu()
    assert not cache.cpu().any()


def test_autograd_is_never_misled():
    weight, x = torch.ones(2).tpu().requires_grad_(), torch.ones(2).tpu()
    with pytest.raises(RuntimeError, match="no derivative"):
        add_to(x, weight)
    loss = (weight * x).sum()
    add_to(x, x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_bad_aliases_and_arguments_are_named():
    with pytest.raises(ValueError, match="3 arguments and 2 results"):
        torch.tpu.stablehlo_op(SET_ROW, input_output_aliases={1: 2})
    with pytest.raises(TypeError, match="cannot update argument 0, which is tensor<1x256xf32>"):
        torch.tpu.stablehlo_op(SET_ROW, input_output_aliases={0: 0})
    x = torch.ones(2).tpu()
    with pytest.raises(ValueError, match="one result to several arguments"):
        jax_op(lambda x, y: x + y, input_output_aliases={0: 0, 1: 0})(x, x)
    with pytest.raises(TypeError, match="argument 0 must be on tpu"):
        add_to(x.cpu(), x)
    with pytest.raises(RuntimeError, match="single memory location"):
        add_to(x[:1].expand(2), x)
