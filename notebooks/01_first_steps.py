# ruff: noqa: F401

import marimo

__generated_with = "0.26.1"
app = marimo.App()


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    # First steps

    Train two small models on `"tpu"`, and compare their losses with the CPU's.

    Importing `torch_tpu` adds the device `"tpu"`. On a TPU VM, that device is a chip. On any other
    machine, the TPU's compiler, XLA, compiles the same programs for the CPU instead. That
    substitute is called the CPU plugin, and its speed says nothing about a TPU's.
    """)


@app.cell
def _():
    import copy
    import time

    import matplotlib.pyplot as plt
    import torch
    from sklearn.datasets import load_digits
    from torch import nn

    import torch_tpu

    print(torch.tpu.get_device_name())
    return copy, load_digits, nn, plt, time, torch


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    The data are scikit-learn's 1,797 handwritten digits, by E. Alpaydin and C. Kaynak. The models
    are an MLP and a CNN.
    """)


@app.cell
def _(load_digits, nn, torch):
    _digits = load_digits()
    images = torch.tensor(_digits.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(_digits.target)

    torch.manual_seed(0)
    batches = torch.randint(len(images), (150, 64))
    models = {
        "MLP": nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)),
        "CNN": nn.Sequential(
            nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(144, 10)
        ),
    }
    return batches, images, labels, models


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    The training loop is the one that you would write for any device. It runs for each model on both
    devices, and records the loss, the speed and the memory at every step.
    """)


@app.cell
def _(batches, copy, images, labels, models, nn, time, torch):
    def train(start, device):
        model, history = copy.deepcopy(start).to(device), []
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for batch in batches:
            begun = time.perf_counter()
            loss = nn.functional.cross_entropy(
                model(images[batch].to(device)), labels[batch].to(device)
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            value = loss.item()
            speed = len(batch) / (time.perf_counter() - begun)
            history.append((value, speed, torch.tpu.memory_reserved() / 1024))
        return torch.tensor(history).T

    runs = {
        (name, device): train(models[name], device) for name in models for device in ("tpu", "cpu")
    }
    for _name in models:
        torch.testing.assert_close(
            runs[_name, "tpu"][0, :20], runs[_name, "cpu"][0, :20], rtol=1e-3, atol=0
        )
    return (runs,)


@app.cell
def _(plt, runs):
    _figure, _axes = plt.subplots(1, 3, figsize=(12, 3.2), layout="constrained")
    for (_name, _device), _curves in runs.items():
        _style = {
            "color": "C0" if _name == "MLP" else "C1",
            "linestyle": "-" if _device == "tpu" else ":",
        }
        for _axis, _curve in zip(_axes, _curves if _device == "tpu" else _curves[:2], strict=False):
            _axis.plot(_curve, label=f"{_name} on {_device}", **_style)
    _axes[0].set(title="Loss", xlabel="Step")
    _axes[1].set(title="Images a second", xlabel="Step", yscale="log")
    _axes[2].set(title="Device memory, KiB", xlabel="Step", ylim=(0, None))
    _axes[0].legend()
    plt.close(_figure)  # Otherwise Jupyter shows the figure twice.
    _figure


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    The losses on `"tpu"` match the CPU's, so the dotted lines in the first plot lie under the solid
    ones. The first steps are slow, because XLA compiles them. The compiled code is cached on disk,
    so the next run of this notebook starts sooner.
    """)


@app.cell(hide_code=True)
def _():
    import marimo as mo

    return (mo,)


if __name__ == "__main__":
    app.run()
