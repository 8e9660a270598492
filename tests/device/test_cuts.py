"""Where a thread's ops are cut depends on those ops alone."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from support import counted, hidden, new_programs


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def cuts_of(function):
    """Returns how often the function cuts the tape, by the reason."""
    torch.tpu.synchronize()
    with torch.tpu.explain() as explanation:
        function()
    cuts = {}
    for entry in explanation.entries:
        if entry.kind == "cut":
            cuts[entry.detail] = cuts.get(entry.detail, 0) + entry.count
    return cuts


@pytest.mark.usefixtures("exact_shapes")
def test_reading_a_finished_tensor_launches_nothing():
    uploaded = torch.arange(3.0).to("tpu")
    computed = uploaded * 2
    torch.tpu.synchronize()
    recorded = computed + 1
    torch.tpu.reset_metrics()
    assert uploaded.tolist() == [0, 1, 2] and computed[2].item() == 4
    assert counted("executions") == 0
    assert recorded.tolist() == [1, 3, 5] and counted("executions") == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.usefixtures("exact_shapes")
@pytest.mark.alone
def test_a_logging_thread_does_not_change_the_programs_of_training(dtype):
    layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(6)).to("tpu", dtype)
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.01)
    old = torch.ones(8, dtype=dtype).to("tpu")
    event = torch.tpu.Event()
    event.record()

    def log():
        assert old[0].item() == 1 and (old * 2).sum().item() == 16
        event.query()
        torch.tpu.current_stream().query()

    def step(logs_after):
        x = old
        for depth, layer in enumerate(layers):
            x = layer(x).tanh()
            if depth == logs_after:
                on_another_thread(log)
        x.sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(None), step(None), log()
    torch.tpu.reset_metrics()
    for depth in range(len(layers)):
        step(depth)
    torch.tpu.synchronize()
    assert new_programs() == 0


@pytest.mark.usefixtures("exact_shapes")
def test_another_thread_takes_only_the_ops_that_it_needs():
    x = torch.ones(5).to("tpu")
    first = x + 1
    second = first * 3
    torch.tpu.reset_metrics()
    assert on_another_thread(first.tolist) == [2] * 5 and counted("executions") == 1
    assert on_another_thread(lambda: (second - 1).tolist()) == [5] * 5
    assert counted("executions") == 3


def test_ops_of_a_thread_that_has_ended_are_not_lost():
    x = torch.zeros(3).to("tpu")
    results = [on_another_thread(lambda step=step: x + step) for step in range(20)]
    assert torch.stack(results)[:, 0].tolist() == list(range(20))


def test_an_update_stays_undone_when_another_thread_reads_the_error_first():
    table, total = torch.arange(4.0).to("tpu"), torch.ones(1).to("tpu")
    row = table[hidden([9])]
    total += row
    total *= 2
    with pytest.raises(IndexError):
        on_another_thread(row.cpu)
    assert total.tolist() == [1]


class Cycle:
    def __init__(self, tensor):
        self.itself, self.tensor = self, tensor


def test_cuts_follow_neither_the_collector_nor_the_length_in_a_bucket():
    # A tape may keep a 64th of the memory in uploads, and each of these counts as 32 MiB.
    uploads_per_cut = torch.tpu.mem_get_info()[1] // 64 // (32 << 20) + 1

    def accumulate(rows, collects_at):
        total = torch.zeros((), device="tpu")
        for step in range(uploads_per_cut + 3):
            total += Cycle(torch.empty(rows, 8192).to("tpu")).tensor[0, 0]
            if step in collects_at:
                gc.collect(0)

    gc.disable()
    try:
        runs = [(1024, ()), (900, range(1000)), (960, (3, 4))]
        cuts = [cuts_of(lambda run=run: accumulate(*run)) for run in runs]
    finally:
        gc.enable()
        gc.collect()
    assert cuts == [{"many uploads have piled up": 1}] * 3


def test_a_loop_of_changing_lengths_is_cut_between_its_rounds():
    weight = torch.ones(4, 4).to("tpu")

    def loop():
        total = torch.zeros((), device="tpu")
        for length in range(65, 90):
            x = torch.ones(length, 4).to("tpu") @ weight
            for _ in range(100):
                x = x.neg()
            total += x.sum()
        assert total.item() == 16 * sum(range(65, 90))

    assert cuts_of(loop) == {"a long loop begins its next round": 2, "a value is read": 1}


@pytest.mark.alone
def test_weights_of_several_shapes_are_padded_without_any_download():
    weights = [torch.ones(64, 1000 + 300 * i).to("tpu") for i in range(6)]
    x = torch.ones(1, 64).to("tpu")
    for round_ in range(3):
        torch.tpu.reset_metrics()
        assert [(x @ w).sum().item() for w in weights] == [w.numel() for w in weights]
        assert counted("bytes_to_host") == 4 * len(weights)
        assert round_ == 0 or counted("bytes_to_device") == 0


@pytest.mark.parametrize("source", ["uploaded", "computed"])
@pytest.mark.alone
def test_a_large_program_pads_its_inputs_without_any_download(source):
    lengths = (70, 90, 80, 100, 110)
    batches = [torch.ones(length, 4, dtype=torch.bfloat16) for length in lengths]
    on_device = [batch.to("tpu") for batch in batches]
    if source == "computed":
        on_device = [batch.abs().int() for batch in on_device]
        torch.tpu.synchronize()

    def model(x):
        x = x.float()
        for _ in range(24):
            x = x.softmax(0) + 1
        return x.sum()

    torch.tpu.reset_metrics()
    for batch, x in zip(batches, on_device, strict=True):
        torch.testing.assert_close(model(x).cpu(), model(batch))
    assert counted("bytes_to_host") == 4 * len(lengths)
    # Two shapes run exact, and the rest share a program. Padding on the device takes a small one.
    assert new_programs() <= (3 if source == "uploaded" else 6)


@pytest.mark.parametrize("source", ["uploaded", "computed"])
@pytest.mark.alone
def test_a_deep_model_pads_its_inputs_without_any_download(source):
    batches = [torch.ones(length, 4, dtype=torch.bfloat16) for length in (70, 90, 80, 100, 110)]
    on_device = [batch.to("tpu") for batch in batches]
    if source == "computed":
        on_device = [batch.abs().int() for batch in on_device]
        torch.tpu.synchronize()

    def model(x):
        x = x.float()
        for _ in range(60):
            x = x.softmax(0) + 1
        return x.amax()

    for index, (batch, x) in enumerate(zip(batches, on_device, strict=True)):
        torch.tpu.reset_metrics()
        torch.testing.assert_close(model(x).cpu(), model(batch))
        assert counted("bytes_to_host") == 4
        # The third shape compiles the padded blocks. Padding on the device takes a small program.
        assert index < 3 or new_programs() <= (0 if source == "uploaded" else 1)
