# ruff: noqa: F401

import marimo

__generated_with = "0.26.1"
app = marimo.App()


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    # Planning and profiling

    Check that a job fits on a TPU, and find out where a running job spends its time.

    `torch.tpu.plan` asks the real TPU compiler about a job without running the job. So the model
    below needs neither a TPU nor memory for its billion weights. Planning needs the `[tpu]` extra.
    Without that extra, the second cell prints an error in place of each plan.
    """)


@app.cell
def _():
    import torch
    from torch import nn

    import torch_tpu

    def train_step(width, layers, tokens):
        with torch.device("tpu"):
            model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
        optimizer = torch.optim.AdamW(model.parameters())
        loss = model(torch.ones(tokens, width, device="tpu")).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return torch, train_step


@app.cell
def _(torch, train_step):
    for _chip in ("v5e", "v6e"):
        try:
            with torch.tpu.plan(_chip) as _plan:
                train_step(width=8192, layers=16, tokens=4096)
            print(str(_plan).partition("\n\nLargest")[0], end="\n\n")
        except (ImportError, RuntimeError) as error:
            print(error)


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    For a job that does run, `torch.tpu.explain` ranks your source lines by the time that they spend
    compiling, waiting for the device and running ops on the CPU.
    """)


@app.cell
def _(torch, train_step):
    with torch.tpu.explain() as _report:
        for _tokens in (32, 32, 20):
            train_step(width=64, layers=1, tokens=_tokens).item()
    print(_report)


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    `torch.profiler` shows the device's time beside the host's.
    """)


@app.cell
def _(torch, train_step):
    torch.tpu.synchronize()  # Keeps the end of the previous step out of the profile.
    with torch.profiler.profile() as _profile:
        train_step(width=64, layers=1, tokens=32).item()
    for _row in _profile.key_averages():
        if _row.key.startswith("tpu::"):
            _times = f"host {_row.cpu_time_total:6.0f} µs, device {_row.device_time_total:6.0f} µs"
            print(f"{_row.key:<16} x{_row.count:<3} {_times}")


@app.cell(hide_code=True)
def _():
    import marimo as mo

    return (mo,)


if __name__ == "__main__":
    app.run()
