# ruff: noqa: F401

import marimo

__generated_with = "0.26.1"
app = marimo.App()


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    # torch.compile

    Cut the time that Python takes in each step.

    Eager ops on `"tpu"` are already fused into programs, so `torch.compile` seldom changes the
    device's work. What it saves is the time to run your Python and to record each op. That matters
    most for a model of many small layers, like this one.
    """)


@app.cell
def _():
    import timeit

    import torch
    from torch import nn

    import torch_tpu

    model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.GELU()) for _ in range(30))).to(
        "tpu"
    )
    compiled = torch.compile(model)
    x = torch.randn(4, 16).to("tpu")
    return compiled, model, timeit, torch, x


@app.cell
def _(compiled, model, timeit, torch, x):
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), model(x))
        for _name, _function in (("eager", model), ("compiled", compiled)):
            _function(x).cpu()
            _seconds = min(timeit.repeat(lambda f=_function: f(x).cpu(), number=20, repeat=5)) / 20
            print(f"{_name}: {_seconds * 1e6:.0f} µs a call")


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    An `if` on a tensor's value makes Python wait for the device. `torch.cond` puts the branch
    inside the program, so Python does not wait.
    """)


@app.cell
def _(torch):
    @torch.compile(fullgraph=True)
    def shrink_if_large(v):
        return torch.cond(v.norm() > 1, lambda t: t / t.norm(), torch.clone, (v,))

    print(shrink_if_large(torch.tensor([3.0, 4.0]).to("tpu")))


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    To see what the compiler is given, call `export_stablehlo`. It returns a function's program in
    StableHLO, the input language of XLA.
    """)


@app.cell
def _(torch):
    print(torch.tpu.export_stablehlo(torch.tanh, [torch.ones(2)]))


@app.cell(hide_code=True)
def _():
    import marimo as mo

    return (mo,)


if __name__ == "__main__":
    app.run()
