"""Scenarios in which the strict plugin's compiler or device stalls, and other calls must return.

A call that waited would never return, so a watchdog ends the process with every thread's stack.
"""

import faulthandler
import io
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stderr

import strict_plugin
import torch

FOREVER = 10**12
MIB = 1 << 20


@contextmanager
def stalled(pause):
    numbers = strict_plugin.numbers()
    usual = getattr(numbers, pause)
    setattr(numbers, pause, FOREVER)
    faulthandler.dump_traceback_later(60, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
        setattr(numbers, pause, usual)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def executions():
    return torch.tpu.metrics()["executions"]


def a_compilation_stops_no_other_thread():
    def train(weight):
        optimizer = torch.optim.SGD([weight], lr=1)
        (weight * 2).sum().backward()
        optimizer.step()
        weight.grad = None
        return weight.tolist()

    weights = [torch.zeros(2).to(device).requires_grad_() for device in ("tpu:0", "tpu:1")]
    assert [train(weight) for weight in weights] == [[-2, -2]] * 2
    x = torch.ones(3).to("tpu")
    strict_plugin.fail("Client_Compile", FOREVER)
    with ThreadPoolExecutor(1) as pool, stalled("compile_microseconds"):
        compiled = pool.submit(lambda: x.cumsum(0).tolist())
        wait_until(lambda: strict_plugin.numbers().calls_until_fault < FOREVER)
        assert x.tolist() == [1, 1, 1]
        assert [train(weight) for weight in weights] == [[-4, -4]] * 2
        assert not compiled.done()
    assert compiled.result() == [1, 2, 3]


def a_wait_for_the_device_stops_no_other_thread():
    x = torch.ones(3).to("tpu")
    (x + 1).cpu()
    launched = executions()
    with ThreadPoolExecutor(1) as pool, stalled("delay_microseconds"):
        read = pool.submit(lambda: (x + 1).tolist())
        wait_until(lambda: executions() > launched)
        y = (x * 2).exp().log().round()
        assert torch.tpu.mem_get_info()[0] > 0 and not read.done()
    assert read.result() == y.tolist() == [2, 2, 2]


def events_and_copies_return_at_once():
    x, large = torch.ones(MIB).to("tpu"), torch.ones(9 * MIB).pin_memory()
    earlier, start, end = (torch.tpu.Event(enable_timing=True) for _ in range(3))
    earlier.record()
    earlier.synchronize()
    with stalled("delay_microseconds"), stalled("compile_microseconds"):
        start.record()
        host = x.mul_(3).to("cpu", non_blocking=True)
        uploaded = large.to("tpu", non_blocking=True)
        end.record()
        assert not end.query() and not torch.tpu.current_stream().query()
        assert earlier.query()
        earlier.synchronize()
        time.sleep(0.05)
    end.synchronize()
    assert host.unique().tolist() == [3] and uploaded.sum().item() == 9 * MIB
    assert start.elapsed_time(end) >= 50 and earlier.elapsed_time(start) >= 0


def a_held_update_is_launched_without_another_call():
    weight = torch.ones(MIB).to("tpu").requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=1)

    def step():
        optimizer.zero_grad()
        weight.square().sum().backward()
        optimizer.step()

    # The second step shows that this loop keeps its gradients, so its steps stay two programs.
    for _ in range(2):
        step()
        torch.tpu.synchronize()
    launched = executions()
    with stalled("delay_microseconds"):
        step()
        assert executions() == launched + 1
    wait_until(lambda: executions() == launched + 2)
    assert weight[0].item() == -1


def blocks_compile_side_by_side_while_the_host_records():
    x = torch.ones(4).to("tpu")
    strict_plugin.fail("Client_Compile", FOREVER)
    with stalled("compile_microseconds"):
        for function in (torch.cumsum, torch.cumprod):
            for _ in range(700):
                x = function(x, 0).sign()
        wait_until(lambda: strict_plugin.numbers().calls_until_fault <= FOREVER - 2)
        assert executions() == 0
    assert x.tolist() == [1] * 4


class Screen(io.StringIO):
    """Ends the compiler's pause as soon as anything is shown."""

    def isatty(self):
        return True

    def write(self, text):
        strict_plugin.numbers().compile_microseconds = 0
        return super().write(text)


def a_long_compilation_shows_at_a_terminal_and_not_in_a_log():
    x = torch.ones(4).to("tpu")
    with redirect_stderr(Screen()) as quick:
        x.exp().cpu()
    with stalled("compile_microseconds"), redirect_stderr(Screen()) as screen:
        x.sin().cpu()
    # This wait follows the last one closely, so a terminal would show it at once.
    strict_plugin.numbers().compile_microseconds = 300_000
    with redirect_stderr(io.StringIO()) as log:
        x.cos().cpu()
    assert quick.getvalue() == log.getvalue() == ""
    _, shown, *_, erased, rest = screen.getvalue().split("\r")
    assert shown == "torch_tpu: compiling, 1 program left (3 s)"
    assert erased == " " * len(shown) and rest == ""
