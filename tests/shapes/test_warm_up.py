"""After a warm-up nothing compiles, and a setting makes sure of that."""

import inspect
import itertools
import threading

import pytest
import torch
from torch import nn

from forking import fork
from support import new_programs
from torch_tpu import _status


def this_line():
    return inspect.currentframe().f_back.f_lineno


def check_declared_sizes(dtype):
    torch.manual_seed(0)
    table, weight = torch.randn(50, 16).to(dtype), torch.randn(16, 16).to(dtype)
    weights = {device: (table.to(device), weight.to(device)) for device in ("cpu", "tpu")}

    def pooled(ids, device):
        table, weight = weights[device]
        return (table[ids.to(device)] @ weight).float().softmax(1).amax(1).cpu()

    def serve(batch, length):
        return pooled(torch.zeros(batch, length, dtype=torch.long), "tpu")

    torch.tpu.warm_up(serve, batch=range(1, 7), length=range(2, 141), workers=3)
    torch.tpu.set_compilation_allowed(False)
    before = new_programs()
    for batch, length in itertools.product(range(1, 7), [*range(2, 141, 9), 8, 9, 16, 128, 129]):
        ids = torch.randint(50, (batch, length))
        tolerance = 1e-5 if dtype == torch.float32 else 5e-2
        torch.testing.assert_close(pooled(ids, "tpu"), pooled(ids, "cpu"), atol=tolerance, rtol=0)
    # Shapes that stop changing would otherwise get exact programs.
    torch.tpu.set_compilation_allowed(True)
    for _ in range(300):
        serve(3, 77)
    assert new_programs() == before


@pytest.mark.alone
def test_no_declared_size_compiles_after_a_warm_up():
    check_declared_sizes(torch.float32)


@pytest.mark.mesh("data=2")
def test_a_warm_up_in_bfloat16_on_a_mesh():
    check_declared_sizes(torch.bfloat16)


def test_the_workers_run_side_by_side_in_the_modes_of_the_caller():
    both, modes = threading.Barrier(2, timeout=60), set()

    def note(length):
        if threading.current_thread() is not threading.main_thread():
            both.wait()
        autocast = torch.is_autocast_enabled("tpu"), torch.get_autocast_dtype("tpu")
        modes.add((torch.is_inference_mode_enabled(), torch.tpu.current_device(), *autocast))

    with torch.inference_mode(), torch.tpu.device(1), torch.autocast("tpu", torch.float16):
        torch.tpu.warm_up(note, length=[16, 32], workers=2)
    assert modes == {(True, 1, True, torch.float16)}


def test_one_worker_calls_only_with_declared_sizes_and_shows_its_progress(monkeypatch):
    lines, calls = [], []
    monkeypatch.setattr(_status, "show", lines.append)
    torch.tpu.warm_up(
        lambda length: calls.append((length, threading.get_ident())),
        length=range(20, 1000, 10),
        workers=1,
    )
    assert set(calls) < {(length, threading.get_ident()) for length in range(20, 1000, 10)}
    assert {20, 990} < {length for length, _ in calls}
    assert f"call {len(calls)} of {len(calls)}" in lines[-2] and lines[-1] == ""


@pytest.mark.parametrize("workers", [1, 2])
def test_an_error_of_the_function_ends_the_warm_up(workers):
    with pytest.raises(ZeroDivisionError):
        torch.tpu.warm_up(lambda length: 1 / (length - 64), length=range(2, 99), workers=workers)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, TypeError, "at least one dimension"),
        ({"length": 8}, TypeError, "length must be a range or a list"),
        ({"length": [1.5]}, TypeError, "length must be a range or a list"),
        ({"length": []}, ValueError, "at least one size"),
        ({"length": range(8)}, ValueError, "none below 1"),
        ({"length": [8], "workers": 0}, ValueError, "workers must be at least 1"),
    ],
)
def test_bad_declarations_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        torch.tpu.warm_up(print, **options)


def check_the_error_names_its_line():
    """Needs a process without a disk cache, whose programs could be loaded."""
    x = torch.ones(5).tpu()
    assert x.cos().sum().item() > 0
    torch.tpu.set_compilation_allowed(False)
    assert not torch.tpu.is_compilation_allowed() and x.cos().sum().item() > 0

    y, line = x.sin(), this_line()
    total = y.sum()
    with pytest.raises(RuntimeError, match=rf"test_warm_up.py:{line} needs a new program"):
        total.item()
    assert x.cos().sum().item() > 0 and new_programs() == 1

    torch.tpu.set_compilation_allowed(True)
    assert x.sin().sum().item() == pytest.approx(torch.ones(5).sin().sum().item())


def test_a_forbidden_compilation_is_an_error_that_names_its_line():
    fork(check_the_error_names_its_line)


def check_a_forbidden_step_keeps_the_weights():
    model = nn.Linear(200, 200).tpu()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        model(x.tpu()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.tpu.synchronize()

    for _ in range(4):
        step(torch.randn(4, 200))
    before = model.weight.detach().cpu()
    torch.tpu.set_compilation_allowed(False)
    with pytest.raises(RuntimeError, match=r"forbids compiling.* went from 4 to 3"):
        step(torch.randn(3, 200))
    assert torch.equal(model.weight.cpu(), before)
    torch.tpu.set_compilation_allowed(True)
    optimizer.zero_grad()
    step(torch.randn(3, 200))
    assert not torch.equal(model.weight.cpu(), before)


def test_a_forbidden_training_step_keeps_the_weights():
    fork(check_a_forbidden_step_keeps_the_weights)
