# ruff: noqa: F401

import marimo

__generated_with = "0.26.1"
app = marimo.App()


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    # Custom kernels

    Add an op that PyTorch does not have.

    If you can write the op as a function of PyTorch ops, do that: the function is fused like any
    other code. Otherwise write it in StableHLO, the input language of XLA. For example, StableHLO
    can count the set bits of an integer, and PyTorch cannot:
    """)


@app.cell
def _():
    import torch

    import torch_tpu

    return (torch,)


@app.cell
def _(torch):
    count_bits = torch.tpu.stablehlo_op("""
        func.func @main(%x: tensor<4xi32>) -> tensor<4xi32> {
          %y = stablehlo.popcnt %x : tensor<4xi32>
          return %y : tensor<4xi32>
        }
    """)
    print(count_bits(torch.tensor([0, 6, 254, -2], dtype=torch.int32).to("tpu") + 1))


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    StableHLO text has fixed shapes and no gradient. With the `[pallas]` extra you can write the op
    in JAX instead, which generates the StableHLO for each shape, and the gradient too.
    """)


@app.cell
def _(torch):
    import jax
    from jax.experimental import pallas

    from torch_tpu.pallas import jax_op

    _x = torch.tensor([-1.0, 0.0, 2.0]).to("tpu").requires_grad_()
    jax_op(jax.nn.squareplus)(_x).sum().backward()
    print(_x.grad)
    return jax, jax_op, pallas


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    A JAX function may call a kernel written in Pallas, JAX's kernel language. On a TPU, the kernel
    is compiled for the chip. On the CPU plugin, Pallas interprets it. `examples/flash_attention.py`
    is a larger kernel.
    """)


@app.cell
def _(jax, jax_op, pallas, torch):
    def _kernel(x, y, out):
        out[...] = x[...] * y[...] + 1

    @jax_op
    def multiply_add(x, y):
        interpret = "CPU plugin" in torch.tpu.get_device_name()
        result = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pallas.pallas_call(_kernel, result, interpret=interpret)(x, y)

    _x = torch.full((8, 128), 3.0, device="tpu")
    print(multiply_add(_x, _x)[0, :4])


@app.cell(hide_code=True)
def _():
    import marimo as mo

    return (mo,)


if __name__ == "__main__":
    app.run()
