"""`torch.tpu.pallas.jax_op` and `torch.tpu.precision`, as code for Google's TorchTPU calls them."""

import functools
import re
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest
import torch
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from forking import fork, fork_python
from support import OUR_WARNINGS_FAIL, counted
from torch_tpu import pallas

Precision = torch.tpu.Precision
pytestmark = pytest.mark.filterwarnings(OUR_WARNINGS_FAIL)
both_ways = pytest.mark.parametrize(
    "prepare", [lambda f: f, torch.compile(fullgraph=True)], ids=["eager", "compiled"]
)


@torch.tpu.pallas.jax_op("google::add_lanes", donate_argnums=[0])
def add_lanes(x: jax.Array) -> jax.Array:
    def kernel(source, out):
        out[...] = source[...] + pltpu.get_tpu_info().num_lanes

    return pl.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


@torch.tpu.pallas.jax_op("google::affine")
def affine(
    x: jax.Array, bias: jax.Array | None, scale: int = 2, *, negate: bool = False
) -> tuple[jax.Array, jax.Array]:
    y = x * scale if bias is None else x * scale + bias
    return -y if negate else y, y.sum()


@both_ways
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.usefixtures("exact_shapes")
def test_a_kernel_that_asks_about_the_chip_runs_and_is_fused(dtype, prepare):
    x = torch.tensor([1, 2], dtype=dtype).tpu()
    result = prepare(lambda x: add_lanes(x * 2) - 1)(x).cpu()
    assert (result.tolist(), result.dtype) == ([129, 131], dtype)
    assert counted("executions") == 1


@both_ways
def test_constants_defaults_and_absent_tensors(prepare):
    x = torch.tensor([1.0, 2]).tpu()
    call = prepare(lambda *args, **kwargs: torch.ops.google.affine(*args, **kwargs))
    assert [result.tolist() for result in call(x, None)] == [[2, 4], 6]
    assert call(x, x, 3, negate=True)[0].tolist() == [-4, -8]
    assert call(x, x, 4)[0].tolist() == [5, 10]


def test_lists_dtypes_and_bound_arguments():
    def cut(parts: list[jax.Array], dtype: jnp.dtype, *, join) -> tuple[jax.Array, ...]:
        return tuple(join(parts).astype(dtype))

    op = torch.tpu.pallas.jax_op("google::cut", functools.partial(cut, join=jnp.concatenate))
    results = op([torch.ones(1).tpu(), torch.zeros(1).tpu()], torch.bfloat16)
    assert [(r.item(), r.dtype) for r in results] == [(1, torch.bfloat16), (0, torch.bfloat16)]


@both_ways
def test_a_jitted_function_with_a_registered_derivative(prepare):
    @torch.tpu.pallas.jax_op("google::triple")
    @jax.jit
    def triple(x: jax.Array) -> jax.Array:
        return x * 3

    triple.register_autograd(lambda ctx, grad: triple(grad))
    x = torch.ones(2).tpu().requires_grad_()
    prepare(lambda x: triple(x).sum())(x).backward()
    assert x.grad.tolist() == [3, 3]


def test_threads_share_an_op_and_a_donated_tensor_takes_the_result():
    def update(start):
        cache = torch.full((5,), start).tpu()
        return cache.copy_(add_lanes(cache))[0].item()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(update, [0.0, 1.0, 2.0])) == [128, 129, 130]


@torch.tpu.pallas.jax_op("google::fill_row", donate_argnums=[2, 1])
def fill_row(value: float, row: jax.Array, cache: jax.Array) -> tuple[jax.Array, jax.Array]:
    return cache[row, 0], cache.at[row].set(value)


@pytest.mark.usefixtures("exact_shapes")
def test_a_donated_tensor_that_is_dropped_needs_no_second_buffer():
    cache, row = torch.ones(256, 256).tpu(), torch.tensor(1).tpu()
    torch.tpu.synchronize()
    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_reserved()
    cache = fill_row(5.0, row, cache)[1]
    torch.tpu.synchronize()
    assert torch.tpu.max_memory_reserved() - before < cache.nbytes
    assert cache.cpu()[:3, 0].tolist() == [1, 5, 1]


@both_ways
def test_a_donated_tensor_that_is_kept_keeps_its_values(prepare):
    cache = torch.ones(256, 256).tpu()
    fill = prepare(lambda row, cache: fill_row(5.0, row, cache))
    old, filled = fill(torch.tensor(1).tpu(), cache.t())
    assert (old.item(), filled.cpu()[1, 0], cache.cpu().max()) == (1, 5, 1)


def test_jax_is_imported_only_with_the_module():
    fork_python("""
        import sys, torch
        assert "torch_tpu" in sys.modules and "jax" not in sys.modules
        from torch.tpu.pallas import jax_op
        assert jax_op is torch.tpu.pallas.jax_op
    """)


def test_jax_op_says_what_it_cannot_do():
    def same(x: jax.Array) -> jax.Array:
        return x

    jax_op = torch.tpu.pallas.jax_op
    with pytest.raises(ValueError, match="namespace::op"):
        jax_op("same", same)
    with pytest.raises(ValueError, match="cannot donate 1"):
        jax_op("google::same", same, donate_argnums=[1])
    with pytest.raises(ValueError, match="x must have a type annotation"):
        jax_op("google::same", lambda x: x)
    with pytest.raises(NotImplementedError, match="one chip"):
        jax_op("google::same", same, mesh=object())


@pytest.mark.parametrize(
    ("kind", "expected"),
    [(None, ("v6e", 1)), ("TPU v5 lite", ("v5e", 1)), ("TPU v5", ("v5p", 2)), ("TPU7x", ("7x", 1))],
)
def test_a_kernel_lowers_for_the_chip_that_it_is_told_about(kind, expected):
    seen = set()

    def kernel(source, out):
        chip = pltpu.get_tpu_info()
        seen.add((str(chip.chip_version), chip.num_cores))
        out[...] = source[...]

    def copy(x):
        return pl.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    op = pallas.jax_op(copy, platform="tpu", device_kind=kind)
    assert "tpu_custom_call" in torch.tpu.export_stablehlo(op, [torch.empty(8, 128)])
    assert seen == {expected}


def passes_of_a_product(dtype=torch.float32):
    text = torch.tpu.export_stablehlo(torch.mm, [torch.ones(2, 2, dtype=dtype)] * 2)
    return re.search(r"<precision (\w+)>", text)[1]


@pytest.mark.parametrize("level", Precision)
def test_precision_holds_in_its_block_for_float32(level):
    with torch.tpu.precision(level):
        assert passes_of_a_product() == level.name
        assert passes_of_a_product(torch.bfloat16) == "DEFAULT"
    assert passes_of_a_product() == "HIGHEST"


def test_blocks_nest_and_an_exception_ends_them():
    with pytest.raises(KeyError), torch.tpu.precision(Precision.HIGH):
        assert torch.tpu.precision(Precision.DEFAULT)(passes_of_a_product)() == "DEFAULT"
        assert passes_of_a_product() == "HIGH"
        raise KeyError
    assert passes_of_a_product() == "HIGHEST"
    with pytest.raises(TypeError, match="Precision, but got 'high'"):
        torch.tpu.precision("high")


def test_a_block_holds_only_for_its_own_thread():
    theirs = torch.tpu.precision(Precision.DEFAULT)
    with ThreadPoolExecutor(1) as pool:
        with torch.tpu.precision(Precision.HIGH):
            assert pool.submit(passes_of_a_product).result() == "HIGHEST"
            pool.submit(theirs.__enter__).result()
            assert passes_of_a_product() == "HIGH"
        assert pool.submit(passes_of_a_product).result() == "DEFAULT"
        pool.submit(theirs.__exit__).result()
    assert passes_of_a_product() == "HIGHEST"


def test_a_block_overrides_the_setting_of_the_process_and_leaves_it_alone():
    torch.set_float32_matmul_precision("high")
    try:
        with torch.tpu.precision(Precision.DEFAULT):
            assert passes_of_a_product() == "DEFAULT"
            assert torch.get_float32_matmul_precision() == "high"
        assert passes_of_a_product() == "HIGH"
    finally:
        torch.set_float32_matmul_precision("highest")


def multiply_at_each_level():
    def inside(x):
        with torch.tpu.precision(Precision.HIGH):
            y = x @ x
        return y @ y

    square = torch.compile(lambda x: x @ x, fullgraph=True)
    for level in Precision:
        with torch.tpu.precision(level):
            result = square(torch.ones(2, 2).tpu())
        result.cpu()
    torch.compile(inside)(torch.ones(3, 3).tpu()).cpu()


def test_compiled_code_follows_blocks_around_it_and_inside_it(tmp_path):
    fork(multiply_at_each_level, TORCH_TPU_DUMP=tmp_path)
    text = "".join(path.read_text() for path in tmp_path.rglob("*.mlir"))
    products = re.findall(r"<precision (\w+)>.*\(tensor<(\d)x", text)
    around = [(level.name, "2") for level in Precision]
    assert sorted(products) == sorted([*around, ("HIGH", "3"), ("HIGHEST", "3")])
