"""Events and non-blocking copies give the values and the order that they give on CUDA."""

import random

import pytest
import torch

from support import buckets, counted, hidden


def recorded_event(**options):
    event = torch.tpu.Event(**options)
    event.record()
    return event


@pytest.mark.usefixtures("exact_shapes")
def test_an_event_concerns_only_the_ops_before_it():
    x = torch.ones(6).to("tpu")
    torch.tpu.reset_metrics()
    before = x + 1
    event = recorded_event()
    after = before * 5
    assert counted("executions") == 0
    event.synchronize()
    assert event.query() and before.tolist() == [2] * 6 and counted("executions") == 1
    assert after.tolist() == [10] * 6 and counted("executions") == 2


def test_polling_an_event_is_enough_to_finish_a_copy():
    host = (torch.ones(7).to("tpu").exp().floor()).to("cpu", non_blocking=True)
    event = recorded_event()
    while not event.query():
        pass
    assert host.is_pinned() and host.tolist() == [2] * 7


VIEWS = {
    "whole": lambda x: x,
    "rows": lambda x: x[1:3],
    "transposed": lambda x: x.t(),
    "strided": lambda x: x[:, ::2],
    "expanded": lambda x: x[:1].expand(4, -1),
}


@pytest.mark.parametrize("padding", ["on", "poisoned"])
@pytest.mark.parametrize("seed", range(3))
def test_non_blocking_copies_keep_their_order(seed, padding):
    """Copies go to and fro through pinned memory with no wait, while the source is updated."""

    def run(device):
        rng, results = random.Random(seed), []
        x = torch.arange(30.0).view(5, 6).to(device, rng.choice([torch.float32, torch.bfloat16]))
        for _ in range(8):
            view = VIEWS[rng.choice(list(VIEWS))](x)
            dtype = rng.choice([x.dtype, torch.float16, torch.float64, torch.int32])
            host = torch.empty(view.shape, dtype=dtype, pin_memory=device == "tpu")
            for _ in range(rng.choice([1, 2])):
                host.copy_(view, non_blocking=True)
                x.add_(1)
            results += [host, host.to(device, non_blocking=True, copy=True)]
        torch.tpu.synchronize()
        return [result.cpu() for result in results]

    with buckets(padding):
        torch.testing.assert_close(run("tpu"), run("cpu"), rtol=0, atol=0)


def test_a_blocking_read_completes_the_earlier_copies():
    old = torch.ones(1).to("tpu")
    host = torch.full((1 << 20,), 3.0, device="tpu").sqrt().to("cpu", non_blocking=True)
    assert old.item() == 1
    assert host[-1] == torch.tensor(3.0).sqrt()


def test_a_copy_outlives_both_of_its_tensors():
    for _ in range(12):
        torch.full((1 << 20,), 2.0, device="tpu").to("cpu", non_blocking=True)
    large = torch.ones(9 << 20).pin_memory().to("tpu", non_blocking=True)
    assert large.sum().item() == 9 << 20


@pytest.mark.parametrize("wait", ["device", "event", "read"])
def test_waiting_for_a_copy_raises_the_error_of_its_source_once(wait):
    table = torch.arange(4.0).to("tpu")
    table[hidden([9])].to("cpu", non_blocking=True)
    waits = {
        "device": torch.tpu.synchronize,
        "event": recorded_event().synchronize,
        "read": table.cpu,
    }
    with pytest.raises(IndexError):
        waits[wait]()
    torch.tpu.synchronize()


def test_a_non_blocking_copy_between_devices_has_the_value_at_its_call():
    x = torch.arange(1 << 16, device="tpu:0") * 2
    copy = x.to("tpu:1", non_blocking=True)
    x.add_(1)
    assert x[-1].item() == (1 << 17) - 1 and copy[-1].item() == (1 << 17) - 2
