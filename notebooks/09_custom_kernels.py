import marimo

__generated_with = "0.26.1"
app = marimo.App()


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    # Custom kernels

    Most new ops need nothing: a function of PyTorch ops is fused like any other code. For what
    PyTorch cannot say, write StableHLO. PyTorch has no op that counts bits, and XLA does:
    """)


@app.cell
def _():
    import torch

    import torch_tpu  # noqa: F401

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
    With the `[pallas]` extra, JAX can write the StableHLO, for any shape and with gradients.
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
    That includes Pallas kernels. On a TPU they are compiled by Mosaic, and elsewhere they are
    interpreted. `examples/flash_attention.py` is a larger one.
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
