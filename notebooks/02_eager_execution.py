import marimo

__generated_with = "0.26.1"
app = marimo.App()


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    # How eager execution works

    An op on "tpu" does not run at once. It is recorded, and its result has a shape but no value
    yet.
    """)


@app.cell
def _():
    import torch

    import torch_tpu  # noqa: F401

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
    The read *cut* the recording, and all four ops ran as one program. The end of a backward pass
    and an optimizer's step cut too, so a training loop needs no markers.

    Numbers and offsets are arguments of a program, not part of it. These all share one:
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
    Views and updates in place mean what they do on the CPU.
    """)


@app.cell
def _(torch):
    _grid = torch.zeros(2, 3, device="tpu")
    _grid.t()[1].add_(5)
    print(_grid)


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    A wrong shape raises at its line, and so does a bad index that came from the host. One that the
    device computes is found when the program runs, so it raises when its result is read.
    `TORCH_TPU_MODE=blocking` makes it raise at the line.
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
