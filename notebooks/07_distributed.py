# ruff: noqa: F401

import marimo

__generated_with = "0.26.1"
app = marimo.App()


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    # Distributed training

    Train one model on several chips, with DDP and with FSDP2.

    `torchrun` starts one process for each chip. Only one process can hold a chip at a time, so this
    notebook does not use the device itself. It writes a script and starts `torchrun` on it.
    """)


@app.cell
def _():
    import subprocess
    import sys
    import tempfile
    from pathlib import Path

    import torch

    import torch_tpu

    def torchrun(source):
        # Every chip of a TPU VM, or two processes on the CPU plugin.
        count = max(torch.tpu.device_count(), 2)
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            f"--nproc-per-node={count}",
        ]
        with tempfile.TemporaryDirectory() as folder:
            (script := Path(folder, "train.py")).write_text(source)
            print(subprocess.check_output([*launcher, script], text=True))

    return (torchrun,)


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    The script is plain PyTorch. DDP gives every rank the whole model, and FSDP2 gives each rank one
    shard of every weight.
    """)


@app.cell
def _(torchrun):
    torchrun("""
    import torch, torch.distributed as dist, torch_tpu
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group()
    for wrap in (torch.nn.parallel.DistributedDataParallel, fully_shard):
        torch.manual_seed(0)
        linear = torch.nn.Linear(8, 16).to("tpu")
        model = wrap(linear)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(3):
            loss = model(torch.ones(4, 8, device="tpu") + dist.get_rank()).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        share = linear.weight.to_local() if wrap is fully_shard else linear.weight
        if dist.get_rank() == 0:
            print(f"{wrap.__name__}: loss {loss.item():.4f}, this rank holds {list(share.shape)}")
    dist.destroy_process_group()
    """)


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    On the CPU plugin, the ranks exchange their tensors through host memory. On TPUs they use XLA's
    collectives, which move data from chip to chip. The TPU compiler has compiled those collectives,
    but they have not yet run on a TPU.
    """)


@app.cell(hide_code=True)
def _():
    import marimo as mo

    return (mo,)


if __name__ == "__main__":
    app.run()
