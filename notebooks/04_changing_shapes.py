# ruff: noqa: F401

import marimo

__generated_with = "0.26.1"
app = marimo.App()


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    # Changing shapes

    Run inputs of many lengths without compiling a program for each length.

    XLA compiles a program for fixed shapes. When the size of a dimension keeps changing, torch_tpu
    rounds that size up to a *bucket* and fills the rest with *padding*, which never reaches a
    result. All sizes in a bucket share one program, and your tensors keep their true shapes. The
    loop below runs 398 lengths, and counts the programs.
    """)


@app.cell
def _():
    import matplotlib.pyplot as plt
    import torch

    import torch_tpu

    def new_programs():
        return torch.tpu.metrics()["compilations"] + torch.tpu.metrics()["disk_cache_hits"]

    return new_programs, plt, torch


@app.cell
def _(new_programs, plt, torch):
    lengths, counts = range(2, 400), []
    torch.tpu.reset_metrics()
    for _length in lengths:
        _x = torch.randn(_length, 8)
        torch.testing.assert_close(_x.to("tpu").softmax(0).amax(0).cpu(), _x.softmax(0).amax(0))
        counts.append(new_programs())

    _figure, _axis = plt.subplots(figsize=(7, 3), layout="constrained")
    _axis.step(lengths, counts, where="post")
    _axis.set(xlabel="Length", ylabel="Programs so far", ylim=(0, None))
    plt.close(_figure)  # Otherwise Jupyter shows the figure twice.
    _figure


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    Padding is why `generate()` and batches of varying length need no changes. A few ops, such as an
    FFT, cannot be padded, and compile again for each shape. `torch.tpu.explain()` tells you which
    op caused each compilation:
    """)


@app.cell
def _(torch):
    with torch.tpu.explain() as _report:
        for _length in (5, 6, 7):
            torch.fft.rfft(torch.ones(_length).to("tpu")).cpu()
    for _entry in _report.entries:
        if _entry.kind in ("compile", "load"):
            print(_entry.detail)


@app.cell(hide_code=True)
def _():
    import marimo as mo

    return (mo,)


if __name__ == "__main__":
    app.run()
