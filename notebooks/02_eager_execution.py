# ruff: noqa: F401

import marimo

__generated_with = "0.26.1"
app = marimo.App()


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    # How eager execution works

    Find out when your ops really run.

    An op on `"tpu"` does not run when you call it. The op is added to a list, the *tape*, and
    returns a tensor that has a shape but no value yet.
    """)


@app.cell
def _():
    import torch

    import torch_tpu

    return (torch,)


@app.cell
def _(torch):
    x = torch.arange(4.0).to("tpu")
    torch.tpu.synchronize()
    torch.tpu.reset_metrics()
    _y = (x * 2 + 1).sqrt().sum()
    print("programs run before the read:", torch.tpu.metrics()["executions"])
    print("value:", _y.item())
    print("programs run after it:", torch.tpu.metrics()["executions"])
    return (x,)


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    `item()` needed a value, so it *cut* the tape: the four recorded ops were compiled and run as
    one program. The end of a backward pass and an optimizer step also cut the tape, so a training
    loop needs no extra calls.

    Compiling is slow, so programs are reused. Python numbers and the offsets of slices are *runtime
    scalars*: arguments of the program, not constants in it. The three sums below therefore share
    one program, and only the first sum compiles.
    """)


@app.cell
def _(torch, x):
    (x[0:2] * 0.5).sum().item()
    torch.tpu.reset_metrics()
    print([(x[start : start + 2] * scale).sum().item() for start, scale in ((1, 3.0), (2, 0.25))])
    print("compilations:", torch.tpu.metrics()["compilations"])


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    Views and in-place updates behave as they do on the CPU.
    """)


@app.cell
def _(torch):
    _grid = torch.zeros(2, 3, device="tpu")
    _grid.t()[1].add_(5)
    print(_grid)


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    A wrong shape raises an error at the call, and so does a bad index that you uploaded from the
    CPU. An index that the device computes is not known until the program runs, so that error is
    raised when you read the result. To raise every error at its own line, set
    `TORCH_TPU_MODE=blocking`.
    """)


@app.cell
def _(x):
    _picked = x[x.argmax(0, keepdim=True) + 7]
    try:
        _picked.item()
    except IndexError as error:
        print(error)


@app.cell(hide_code=True)
def _():
    import marimo as mo

    return (mo,)


if __name__ == "__main__":
    app.run()
