"""Many threads, and sizes at and beyond the limits."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import run_python, train_with_sgd


@pytest.mark.parametrize("devices", [1, 2])
def test_eight_threads_train_as_each_would_alone(devices):
    starts = [nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)) for _ in range(8)]
    data = torch.randn(16, 4)

    def train(number, device):
        model, batch = copy.deepcopy(starts[number]).to(device), data.to(device)
        train_with_sgd(model, lambda: model(batch).square().mean(), steps=4, lr=0.1)
        return [weight.cpu() for weight in model.parameters()]

    with ThreadPoolExecutor(8) as threads:
        trained = list(threads.map(lambda i: train(i, f"tpu:{i % devices}"), range(8)))
    torch.testing.assert_close(trained, [train(i, "cpu") for i in range(8)])


def test_eight_threads_lose_no_update_of_their_own_rows():
    counts = torch.zeros(8, 3, dtype=torch.int32).to("tpu")

    def count(row):
        for _ in range(20):
            counts[row].add_(row)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(count, range(8)))
    assert counts.tolist() == [[20 * row] * 3 for row in range(8)]


@pytest.mark.optimized
def test_more_elements_than_an_int32_can_count():
    length = 2**31 + 5
    x = torch.zeros(length, dtype=torch.uint8, device="tpu")
    x[-2] = 7
    x[torch.tensor([2**31 + 1], device="tpu")] = 3
    assert x[2**31 :].tolist() == [0, 3, 0, 7, 0]
    assert x[torch.tensor([1, -2], device="tpu")].tolist() == [0, 7]
    assert x.argmax().item() == length - 2
    assert x.cpu()[-4:].to("tpu").tolist() == [3, 0, 7, 0]


def test_a_cat_of_ten_thousand_inputs():
    expected = torch.arange(20_000.0)
    parts = [part.to("tpu") for part in expected.split(2)]
    assert torch.cat(parts).cpu().equal(expected)


HUGE = 1 << 50
ABSURD = {
    "empty": lambda x: x.new_empty(1 << 62),
    "an overflow": lambda x: x.new_ones(1 << 40, 1 << 40),
    "a negative size": lambda x: x.new_ones(-1),
    "a broadcast": lambda x: x.expand(HUGE, 1, 2, 2) + 1,
    "an outer product": lambda x: (
        x.new_ones(1).expand(1 << 31).outer(x.new_ones(1).expand(1 << 31))
    ),
    "resize": lambda x: x.resize_(HUGE),
    "repeat": lambda x: x.repeat(HUGE, 1, 1, 1),
    "arange": lambda x: torch.arange(HUGE, device="tpu"),
    "eye": lambda x: torch.eye(1 << 25, device="tpu"),
    "randperm": lambda x: torch.randperm(HUGE, device="tpu"),
    "pad": lambda x: F.pad(x, (0, HUGE)),
    "replicate": lambda x: F.pad(x, (0, HUGE, 0, 0), mode="replicate"),
    "nearest": lambda x: F.interpolate(x, size=(1, HUGE)),
    "bilinear": lambda x: F.interpolate(x, size=(1, HUGE), mode="bilinear"),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (1, HUGE)),
    "convolution": lambda x: F.conv2d(x, x, padding=(0, HUGE)),
    "fft": lambda x: torch.fft.fft(x.double(), n=HUGE),
    "histc": lambda x: x.histc(HUGE),
    "bincount": lambda x: x.flatten().long().bincount(minlength=HUGE),
    "one_hot": lambda x: F.one_hot(x.long(), HUGE),
    "tril_indices": lambda x: torch.tril_indices(1 << 25, 1 << 25, device="tpu"),
}


@pytest.mark.parametrize("call", ABSURD.values(), ids=ABSURD)
def test_an_absurd_shape_is_refused_at_the_call(call):
    x = torch.ones(1, 1, 2, 2).to("tpu")
    with pytest.raises(RuntimeError, match=r"out of memory|overflow|negative|can't allocate"):
        call(x)
    assert x.tolist() == [[[[1, 1], [1, 1]]]]


@pytest.mark.measures_memory
def test_a_model_survives_a_batch_beyond_the_limit_of_its_process():
    run_python("""
        import copy, resource, pytest, torch, torch_tpu
        from torch import nn
        resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
        assert torch.tpu.mem_get_info()[1] == 3 << 30
        start = nn.Sequential(nn.Linear(8, 4096), nn.BatchNorm1d(4096), nn.Linear(4096, 1))
        model, batch = copy.deepcopy(start).to("tpu"), torch.randn(16, 8)

        def step(model, rows):
            model.zero_grad()
            model(rows.to(model[0].weight.device)).square().mean().backward()
            torch.optim.SGD(model.parameters(), lr=1e-4).step()

        with pytest.raises(torch.OutOfMemoryError):
            step(model, batch.repeat(11000, 1))
        step(model, batch)
        step(start, batch)
        found, expected = ([*one.parameters(), one[1].running_var] for one in (model, start))
        torch.testing.assert_close(found, expected, check_device=False)
    """)
