"""The device compiles and runs few programs, and reuses their memory."""

import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from forking import fork, fork_python
from support import counted, new_programs, run_python

BATCH = 8
OPTIMIZERS = {
    "SGD": lambda p, **how: torch.optim.SGD(p, lr=0.1, momentum=0.9, weight_decay=0.01, **how),
    "Adam": torch.optim.Adam,
    "AdamW": torch.optim.AdamW,
}


class Loop:
    """Training with a schedule, clipping, accumulation and batches sliced from one tensor."""

    def __init__(self, device, optimizer="AdamW", dropout=0.1, **how):
        torch.manual_seed(0)
        layers = nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Dropout(dropout)
        self.model = nn.Sequential(*layers, nn.Linear(32, 4)).to(device)
        self.inputs = torch.randn(1024, 16).to(device)
        self.labels = torch.randint(4, (1024,)).to(device)
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters(), **how)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 100)
        self.position = 0

    def step(self, accumulate=1):
        for _ in range(accumulate):
            rows = slice(self.position, self.position + BATCH)
            self.position += BATCH
            loss = F.cross_entropy(self.model(self.inputs[rows]), self.labels[rows]) / accumulate
            loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.step()
        return loss


@pytest.mark.parametrize("how", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_training_matches_the_cpu(optimizer, how):
    def train(device):
        loop = Loop(device, optimizer, dropout=0, **how)
        return [loop.step(accumulate=2) for _ in range(5)], loop.model.state_dict()

    torch.testing.assert_close(train("tpu"), train("cpu"), check_device=False)


@pytest.mark.parametrize("how", [{}, {"fused": True}], ids=str)
@pytest.mark.alone
def test_training_stops_compiling_once_each_kind_of_step_was_seen_twice(how):
    loop = Loop("tpu", **how)

    def each_kind():
        loop.step()
        loop.step(accumulate=3)
        loop.step().item()

    each_kind()
    each_kind()
    torch.tpu.reset_metrics()
    for _ in range(8):
        each_kind()
        loop.step()
    assert new_programs() == 0


def python_calls_of_a_step(device):
    """Counts the calls of Python functions, under each part of the path of their file."""
    loop, calls = Loop(device, foreach=True), Counter()
    for _ in range(3):
        loop.step()
    torch.tpu.synchronize()
    torch.tpu.reset_metrics()

    def count(frame, event, _):
        if event == "call":
            calls.update(Path(frame.f_code.co_filename).parts)

    sys.setprofile(count)
    try:
        loop.step()
    finally:
        sys.setprofile(None)
    torch.tpu.synchronize()
    return calls


@pytest.mark.usefixtures("exact_shapes")
def test_a_plain_step_is_few_executions_and_runs_no_python_per_op():
    usual, calls = python_calls_of_a_step("cpu"), python_calls_of_a_step("tpu")
    assert counted("executions") <= 4 and calls["_register.py"] + calls["_tpu"] <= 4
    for place in ("_decomp", "_refs", "_prims", "_meta_registrations.py", "_ops.py"):
        assert calls[place] == usual[place]


def test_a_decomposition_runs_in_python_only_once():
    x = torch.rand(3, 7).to("tpu")
    torch.renorm(x, 2, 0, 0.5)
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame))
    result = torch.renorm(x, 2, 0, 0.5)
    sys.setprofile(None)
    assert not calls
    torch.testing.assert_close(result.cpu(), torch.renorm(x.cpu(), 2, 0, 0.5))


def losses_and_compilations():
    loop = Loop("tpu")
    return [loop.step().item() for _ in range(4)], counted("compilations")


def test_a_second_process_compiles_nothing(tmp_path):
    losses, compilations = fork(losses_and_compilations, TORCH_TPU_CACHE_DIR=tmp_path).value
    assert compilations > 0
    assert fork(losses_and_compilations, TORCH_TPU_CACHE_DIR=tmp_path).value == (losses, 0)


@pytest.mark.measures_memory
def test_memory_stays_flat_over_ops_that_nobody_reads():
    run_python("""
        import pathlib, torch, torch_tpu
        x, step = torch.zeros(1024, device="tpu"), torch.ones(1024).to("tpu")

        def peaks_after(ops):
            global x
            for _ in range(ops // 2):
                x = (x + step).abs()
            # The peak of getrusage would start from the peak of the parent process.
            status = pathlib.Path("/proc/self/status").read_text()
            kilobytes = int(status.partition("VmHWM:")[2].split()[0])
            return kilobytes, torch.tpu.max_memory_reserved()

        host, device = peaks_after(20_000)
        compilations = torch.tpu.metrics()["compilations"]
        later_host, later_device = peaks_after(100_000)
        assert later_host - host < 8 * 1024 and later_device == device, (host, later_host)
        assert torch.tpu.metrics()["compilations"] == compilations
        assert x[0].item() == 60_000
    """)


@pytest.mark.alone
def test_an_update_in_place_reuses_its_buffer():
    x = torch.ones(1 << 20).to("tpu")
    torch.tpu.synchronize()
    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_reserved()
    x.mul_(2).add_(1)
    torch.tpu.synchronize()
    assert torch.tpu.max_memory_reserved() - before < x.nbytes // 2


@pytest.mark.alone
def test_adam_needs_no_second_copy_of_its_state():
    weight = torch.ones(1 << 20).to("tpu").requires_grad_()
    weight.grad = torch.ones(1 << 20).to("tpu")
    optimizer = torch.optim.AdamW([weight])
    optimizer.step()
    torch.tpu.synchronize()
    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_reserved()
    optimizer.step()
    assert torch.tpu.max_memory_reserved() - before < weight.nbytes // 2


@pytest.mark.optimized
@pytest.mark.parametrize("rows", [16, 32, 128])
def test_a_product_sees_a_matrix_that_was_updated_in_place(rows):
    x, weight = torch.ones(rows, 768).to("tpu"), torch.zeros(768, 3072).to("tpu")
    for step in range(3):
        assert (x @ weight).cpu().unique().tolist() == [768 * step]
        weight.add_(1)
        torch.tpu.synchronize()


@pytest.mark.usefixtures("exact_shapes")
def test_runtime_scalars_and_offsets_are_not_part_of_a_program():
    x = torch.arange(100.0).to("tpu")
    assert (x[0:10] * 0.5).sum().item() == 22.5
    torch.tpu.reset_metrics()
    assert (x[20:30] * 2.0).sum().item() == 490
    assert counted("cache_hits") == counted("executions") == 1


def test_executables_are_dropped_before_memory_mappings_run_out():
    fork_python("""
        import mmap, pathlib, torch, torch_tpu
        limit = int(pathlib.Path("/proc/sys/vm/max_map_count").read_text())
        x = torch.ones(4).tpu()

        def run(length):
            torch.tpu.reset_metrics()
            y = x
            for _ in range(length):
                y = y.neg()
            y.cpu()
            return torch.tpu.metrics()["compilations"]

        assert [run(1), run(1)] == [1, 0]
        crowd = [mmap.mmap(-1, 1) for _ in range(limit // 2)]
        for length in range(200, 220):
            run(length)
        assert run(1) == 1
    """)
