# ruff: noqa: F401

import marimo

__generated_with = "0.26.1"
app = marimo.App()


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    # Mixed precision

    Trade digits of precision for speed.

    A TPU multiplies matrices in bfloat16. To give a float32 result, it combines several bfloat16
    products, called *passes*: six by default. There are two ways to take fewer. The function below
    measures what each way costs in relative error.
    """)


@app.cell
def _():
    import torch
    from torch import nn

    import torch_tpu

    torch.manual_seed(0)
    a, b = torch.randn(2, 256, 256)

    def error_of(product):
        exact = a.double() @ b.double()
        return f"{(product.cpu().double() - exact).norm() / exact.norm():.1e}"

    return a, b, error_of, nn, torch


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    The first way is `torch.set_float32_matmul_precision`, which keeps your tensors in float32.
    `"medium"` takes one pass, `"high"` three and `"highest"` six. The CPU plugin ignores this
    setting, so the three errors differ only on a TPU.
    """)


@app.cell
def _(a, b, error_of, torch):
    for _precision in ("medium", "high", "highest"):
        torch.set_float32_matmul_precision(_precision)
        print(_precision, error_of(a.to("tpu") @ b.to("tpu")))


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    The second way is autocast, which also halves the memory of the activations. bfloat16 has the
    range of float32, so training needs no gradient scaler.
    """)


@app.cell
def _(a, b, error_of, torch):
    with torch.autocast("tpu"):
        _product = a.to("tpu") @ b.to("tpu")
    print(_product.dtype, error_of(_product))


@app.cell
def _(a, nn, torch):
    _model, _x = (
        nn.Sequential(nn.Linear(256, 64), nn.Tanh(), nn.Linear(64, 1)).to("tpu"),
        a.to("tpu"),
    )
    _optimizer = torch.optim.Adam(_model.parameters(), 0.01)
    for _step in range(31):
        with torch.autocast("tpu"):
            _loss = nn.functional.mse_loss(_model(_x), _x[:, :1])
        _optimizer.zero_grad()
        _loss.backward()
        _optimizer.step()
        if _step % 10 == 0:
            print(f"step {_step}: loss {_loss.item():.4f}")


@app.cell(hide_code=True)
def _():
    import marimo as mo

    return (mo,)


if __name__ == "__main__":
    app.run()
