"""Ops that users write in PyTorch, StableHLO or JAX."""

import re
from pathlib import Path

import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
import tpu_compiler
from flash_attention import flash_attention

from forking import fork_python
from support import (
    OUR_WARNINGS_FAIL,
    counted,
    fallback,
    ops_called_from_python,
    run_python,
    to,
    with_gradients,
)
from torch_tpu.pallas import jax_op

pytestmark = pytest.mark.filterwarnings(OUR_WARNINGS_FAIL)
both_ways = pytest.mark.parametrize(
    "prepare", [lambda f: f, torch.compile(fullgraph=True)], ids=["eager", "compiled"]
)

SQUARE = """
#here = loc("kernel.py":1:1)
module @mine attributes {mhlo.num_replicas = 1 : i32} {
  func.func public @main(%x: tensor<3xf32> {my.note = "-> {"}) -> (tensor<3xf32> {a.b}) {
    %y = func.call @op0(%x) : (tensor<3xf32>) -> tensor<3xf32> loc(#here)  // Calls @op0 }
    return %y : tensor<3xf32>
  }
  func.func @op0(%x: tensor<3xf32>) -> tensor<3xf32> {
    %y = stablehlo.multiply %x, %x : tensor<3xf32>
    return %y : tensor<3xf32>
  }
} loc(#here)
"""


def with_derivative(square):
    square.register_autograd(
        lambda ctx, grad: 2 * ctx.saved_tensors[0] * grad,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return square


def python_square(name, device_types=None):
    def square(x: torch.Tensor) -> torch.Tensor:
        return x * x

    op = torch.library.custom_op(
        f"tests::{name}", square, mutates_args=(), device_types=device_types
    )
    op.register_fake(torch.empty_like)
    return with_derivative(op)


SQUARES = {
    "pytorch": python_square("anywhere"),
    "stablehlo": with_derivative(torch.tpu.stablehlo_op(SQUARE)),
    "jax": jax_op(jnp.square),
}


def assert_squares(square, prepare):
    x = torch.randn(3)
    actual = with_gradients(prepare(lambda x: square(square(x) + 1).sin()))(x.tpu())
    expected = with_gradients(lambda x: (x**2 + 1).square().sin())(x)
    torch.testing.assert_close(to("cpu", actual), expected)


@both_ways
@pytest.mark.parametrize("kind", SQUARES)
def test_values_and_gradients(kind, prepare):
    assert_squares(SQUARES[kind], prepare)


def test_the_python_of_an_op_runs_at_every_compiled_call():
    factors = iter([2, 3])

    @torch.library.custom_op("tests::scale", mutates_args=("x",))
    def scale(x: torch.Tensor) -> None:
        x.mul_(next(factors))

    compiled, x = torch.compile(lambda x: scale(x), fullgraph=True), torch.ones(1).tpu()
    compiled(x)
    compiled(x)
    assert x.item() == 6


@pytest.mark.usefixtures("exact_shapes")
def test_the_rest_of_a_graph_with_a_python_op_runs_no_python_per_op():
    square = SQUARES["pytorch"]
    compiled, x = torch.compile(lambda x: square(x.sin().exp()).cos().neg()), torch.ones(3).tpu()
    compiled(x)
    torch.tpu.reset_metrics()
    with ops_called_from_python() as called:
        result = compiled(x)
    assert called == {"tests::anywhere"} and counted("executions") == 1
    torch.testing.assert_close(result.cpu(), -torch.ones(3).sin().exp().square().cos())


@pytest.mark.usefixtures("exact_shapes")
def test_ops_fuse_with_their_neighbours_and_each_other():
    double = torch.tpu.stablehlo_op(SQUARE.replace("multiply", "add"))
    x = torch.tensor([1.0, 2, 3]).tpu()
    assert (SQUARES["jax"](double(SQUARES["stablehlo"](x + 1))) - 1).tolist() == [63, 323, 1023]
    assert counted("executions") == 1


@both_ways
def test_a_cpu_kernel_is_a_counted_fallback(prepare):
    with fallback("allow"):
        assert_squares(python_square("on_cpu", "cpu"), prepare)
    assert counted("cpu_fallbacks") == {"tests::on_cpu": 2}


@both_ways
def test_a_cuda_kernel_points_to_the_docs(prepare):
    square = python_square("on_cuda", "cuda")
    with pytest.raises(NotImplementedError, match=r"tests::on_cuda.*docs/custom-ops\.md"):
        prepare(lambda x: square(x))(torch.ones(3).tpu())


@pytest.mark.parametrize(
    "imports", ["torch_tpu, triton.runtime.jit", "triton.runtime.jit, torch_tpu"]
)
def test_a_triton_kernel_points_to_the_docs(tmp_path, imports):
    """Triton is too large to install for one test, so the test writes a mock of its module."""
    (tmp_path / "triton" / "runtime").mkdir(parents=True)
    (tmp_path / "triton" / "__init__.py").touch()
    (tmp_path / "triton" / "runtime" / "jit.py").write_text(
        "class JITFunction:\n    fn = abs\n    def run(self, *args, grid): return 'launched'"
    )
    code = f"""
        import sys, pytest, torch
        sys.path.insert(0, {str(tmp_path)!r})
        import {imports}
        kernel = triton.runtime.jit.JITFunction()
        assert kernel.run(torch.ones(1), grid=1) == "launched"
        with pytest.raises(NotImplementedError, match="abs is a Triton kernel.*custom-ops.md"):
            kernel.run(torch.ones(1).tpu(), grid=1)
    """
    run_python(code)


@pytest.mark.filterwarnings("ignore:torch_tpu")
def test_an_error_in_a_compiled_graph_names_the_line_of_its_op():
    broken = torch.tpu.stablehlo_op(SQUARE.replace("%x, %x", "%x, %typo"))

    def function(x):
        y = x + 1
        return broken(y) * 2

    line = function.__code__.co_firstlineno + 2
    with pytest.raises(RuntimeError, match=rf"(?s)9:\d+.*undeclared.*test_custom_ops.py:{line}"):
        torch.compile(function)(torch.ones(3).tpu())


def test_malformed_stablehlo_names_its_line_and_column():
    op = torch.tpu.stablehlo_op(SQUARE.replace("%x, %x", "%x, %typo"))
    with pytest.raises(RuntimeError, match=r"(?s)9:\d+.*undeclared"):
        op(torch.ones(3).tpu())
    with pytest.raises(RuntimeError, match="1:1"):
        torch.tpu.stablehlo_op("nonsense")
    with pytest.raises(ValueError, match="static shape"):
        torch.tpu.stablehlo_op(SQUARE.replace("3x", "?x"))


def test_an_argument_that_does_not_match_names_both_types():
    with pytest.raises(TypeError, match="must be tensor<3xf32>, but is tensor<2x2xi64>"):
        SQUARES["stablehlo"](torch.ones(2, 2, dtype=torch.int64).tpu())


def test_jax_with_several_results_and_wide_dtypes():
    pick = jax_op(lambda x, index: (x[index] * 1j, index + 2**40))
    x = torch.tensor([1 + 2j, 3j], dtype=torch.complex128).tpu().requires_grad_()
    picked, shifted = pick(x, torch.tensor([1]).tpu())
    picked.real.sum().backward()
    assert (picked.item(), shifted.item(), x.grad.tolist()) == (-3, 2**40 + 1, [0, -1j])


@both_ways
def test_flash_attention_in_the_interpreter(prepare):
    inputs, attention = list(torch.randn(3, 2, 256, 32)), flash_attention("cpu")
    actual = with_gradients(prepare(lambda *qkv: attention(*qkv)))(*to("tpu", inputs))
    expected = with_gradients(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True))
    torch.testing.assert_close(to("cpu", actual), expected(*inputs))


@pytest.mark.needs_libtpu
def test_flash_attention_compiles_for_a_tpu(tmp_path):
    text = torch.tpu.export_stablehlo(flash_attention("tpu"), [torch.empty(4, 512, 128)] * 3)
    (tmp_path / "attention.mlir").write_text(text)
    assert "tpu_custom_call" in text
    assert tpu_compiler.compile_for("v6e", [tmp_path / "attention.mlir"]) == [None]


def test_the_code_in_the_docs_runs():
    page = (Path(__file__).parents[2] / "docs" / "custom-ops.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.S)
    assert len(blocks) == 6
    fork_python("\n".join(blocks), TORCH_TPU_FALLBACK="error")


def test_a_stablehlo_op_has_a_forward_derivative_only_if_it_is_given_one():
    square = torch.tpu.stablehlo_op(SQUARE)
    x = torch.arange(3.0, device="tpu")
    with pytest.raises(NotImplementedError, match="no forward derivative"):
        torch.func.jvp(square, (x,), (x,))

    class Square(torch.autograd.Function):
        forward = staticmethod(lambda x: square(x))

        @staticmethod
        def setup_context(context, inputs, output):
            context.save_for_forward(*inputs)

        @staticmethod
        def jvp(context, tangent):
            return 2 * context.saved_tensors[0] * tangent

    assert torch.func.jvp(Square.apply, (x,), (x,))[1].tolist() == [0, 2, 8]
