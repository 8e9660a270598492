"""Long runs in which nothing may grow, and a deep model that must cost no more than its share.

Each part runs in a process of its own. `make soak` runs all parts.
"""

import ctypes
import gc
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

from support import QUICK_COMPILES, environment_with, new_programs

MIB = 1 << 20


def kilobytes(field):
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def usage():
    torch.tpu.synchronize()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return {
        # Mapped files are left out: the system reclaims their pages, which could hide a leak.
        "host MiB": round(kilobytes("RssAnon") / 1024, 1),
        "device bytes": torch.tpu.memory_reserved(),
        "memory maps": Path("/proc/self/maps").read_text().count("\n"),
        "programs": new_programs(),
    }


def assert_flat(work, rounds, warm):
    """Compares the end with the state after `warm` rounds, by which every cache is full."""
    for number in range(1, rounds + 1):
        work(number)
        if number == warm:
            early = usage()
        if number % (rounds // 10) == 0:
            print(f"{number:>8,}", late := usage(), flush=True)
    assert late["host MiB"] < early["host MiB"] + 8
    assert late["device bytes"] < early["device bytes"] + MIB
    assert late["memory maps"] < early["memory maps"] * 1.1
    return early, late


def trainer(layers, width=32):
    blocks = [
        nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU(), nn.Dropout(0.1))
        for _ in range(layers)
    ]
    model, data = nn.Sequential(*blocks).to("tpu"), torch.randn(1024, width)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100_000)

    def step(number):
        batch = data[number % 1000 :][:16].to("tpu")
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if number % 10 == 0:
            assert loss.isfinite()

    return step


def steps():
    early, late = assert_flat(trainer(layers=2), 100_000, warm=10_000)
    assert late["programs"] == early["programs"]


def programs():
    def run(length):
        assert torch.ones(length, dtype=torch.uint8).to("tpu").sum().item() == length

    # The largest cache, which holds lowered ops, has room for 16,384 entries.
    _, late = assert_flat(run, 20_000, warm=17_000)
    assert late["programs"] >= 20_000


def depth(layers):
    """Prints the host's time for a step, and how much more host memory than a tiny model takes."""
    trainer(1)(0)
    before = usage()["host MiB"]
    step = trainer(int(layers))
    for number in range(1, 4):
        step(number)
    times = []
    for _ in range(200):
        torch.tpu.synchronize()
        start = time.thread_time()
        step(1)
        times.append(time.thread_time() - start)
    print(json.dumps({"ms": min(times) * 1e3, "MiB": usage()["host MiB"] - before}))


def in_new_process(*arguments, capture=False, **variables):
    with tempfile.TemporaryDirectory() as cache:
        environment = environment_with(TORCH_TPU_CACHE_DIR=cache, **variables)
        command = [sys.executable, __file__, *map(str, arguments)]
        return subprocess.run(command, env=environment, check=True, capture_output=capture).stdout


def main():
    shallow, deep = (json.loads(in_new_process("depth", n, capture=True)) for n in (10, 100))
    for figure in shallow:
        few, many = shallow[figure], deep[figure]
        ratio = many / few
        print(f"10 and 100 layers: {few:.1f} and {many:.1f} {figure}, {ratio:.1f}x", flush=True)
        assert ratio < 15
    in_new_process("steps")
    in_new_process("programs", TORCH_TPU_BUCKETS="off", XLA_FLAGS=QUICK_COMPILES)


if __name__ == "__main__":
    part, *arguments = sys.argv[1:] or ["main"]
    globals()[part](*arguments)
