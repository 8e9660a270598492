"""Scenarios for a process on the strict plugin. test_faults.py runs each scenario."""

import copy
import gc
import itertools
import os
import shutil
import signal
import threading
import time
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import strict_plugin
import torch
from torch import nn
from torch.testing import assert_close

from torch_tpu import _C

numbers = strict_plugin.numbers()
MIB = 1 << 20
FOREVER = 100_000_000


def settle():
    """Lets the device report whatever errors it still has."""
    for _ in range(10):
        with suppress(RuntimeError):
            return torch.tpu.synchronize()
    raise AssertionError("the device keeps failing")


def assert_sound():
    x = torch.arange(4.0).to("tpu")
    assert (x * 0.5 + 1).tolist() == [1, 1.5, 2, 2.5]
    assert numbers.violations == 0


def assert_nothing_leaked(buffers):
    settle()
    _C.forget_executables()
    deadline = time.monotonic() + 10
    # The plugin's callbacks free some objects a little later.
    while (numbers.live_events or numbers.live_executables) and time.monotonic() < deadline:
        time.sleep(0.001)
    assert numbers.live_events == numbers.live_errors == numbers.live_executables == 0
    if numbers.live_buffers > buffers:
        gc.collect()
    assert numbers.live_buffers <= buffers


class Training:
    STEPS = 2

    def __init__(self, device):
        torch.manual_seed(0)
        self.device, self.losses, self.versions = device, [], []
        self.model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
        self.batch = torch.tensor([0, 3, 4, 1])
        self.updates_begun = self.updates_ended = 0

    def run(self):
        self.model.to(self.device)
        self.batch = self.batch.to(self.device)
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.5, momentum=0.25)
        for _ in range(self.STEPS):
            if self.device == "cpu":
                self.versions.append(copy.deepcopy(list(self.model.parameters())))
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(self.model(self.batch[:-1]), self.batch[1:])
            loss.backward()
            self.updates_begun += 1
            optimizer.step()
            self.updates_ended += 1
            self.losses.append(loss.item())
        self.versions.append([weight.cpu() for weight in self.model.parameters()])


def read_unless_lost(tensor):
    try:
        return tensor.detach().cpu()
    except RuntimeError as error:
        assert "has lost its value" in str(error) and "injected" in str(error), error
        return None


def assert_right_or_lost(training, expected, may_lose):
    assert_close(training.losses, expected.losses[: len(training.losses)], rtol=1e-5, atol=0)
    allowed = expected.versions[training.updates_ended : training.updates_begun + 1]
    for position, weight in enumerate(training.model.parameters()):
        value = read_unless_lost(weight)
        if value is None:
            assert may_lose
        else:
            assert any(value.allclose(version[position], atol=1e-6) for version in allowed)


def survives(kind, nth, expected):
    """Trains while the `nth` call of `kind` fails. Returns whether there was such a call."""
    training, has_raised = Training("tpu"), False
    strict_plugin.fail(kind, nth)
    try:
        training.run()
    except RuntimeError as error:
        assert "injected" in str(error), error
        has_raised = True
    has_failed = numbers.calls_until_fault <= 0
    strict_plugin.fail("", 0)
    settle()
    assert_right_or_lost(training, expected, may_lose=has_raised)
    # Either of these failures means that an upload has failed, so the batch may be lost.
    if kind not in ("late_upload", "Event_Await"):
        assert training.batch.tolist() == expected.batch.tolist()
    assert_sound()
    return has_failed


def a_failure_at_every_call():
    warnings.simplefilter("ignore")
    for kind in (
        "Plugin_Initialize",
        "Client_Create",
        "Client_PlatformName",
        "Client_AddressableDevices",
    ):
        strict_plugin.fail(kind, 1)
        with pytest.raises(RuntimeError, match=f"injected failure of {kind}"):
            torch.ones(1, device="tpu")
    for kind in ("Device_GetDescription", "DeviceDescription_Kind", "Client_PlatformVersion"):
        _C.forget_executables()
        strict_plugin.fail(kind, 1)
        with pytest.raises(RuntimeError, match=f"injected failure of {kind}"):
            torch.ones(1, device="tpu").item()

    (expected := Training("cpu")).run()
    bystander = torch.arange(3.0).to("tpu")
    for _ in range(2):
        _C.forget_executables()
        survives("", 1, expected)
    settle()
    buffers, tried = numbers.live_buffers, 0
    cache = Path(os.environ["TORCH_TPU_CACHE_DIR"])
    for kind in strict_plugin.kinds_seen():
        for nth in itertools.count(1):
            if kind in ("Client_Compile", "Executable_Serialize"):
                shutil.rmtree(cache, ignore_errors=True)
            try:
                has_failed = survives(kind, nth, expected)
                assert bystander.tolist() == [0, 1, 2]
                assert_nothing_leaked(buffers)
            except BaseException as error:
                error.add_note(f"call {nth} of {kind}")
                raise
            tried += has_failed
            if not has_failed:
                break
    return tried


def a_late_failure_spares_what_it_did_not_write():
    # The buffer of a tensor of this size is donated to its update.
    lost, spared = torch.ones(MIB).to("tpu"), torch.ones(MIB).to("tpu")
    strict_plugin.fail("late_execution", 1)
    lost.add_(1)
    with pytest.raises(RuntimeError, match="injected"):
        torch.tpu.synchronize()
    # One program updates both tensors.
    lost.mul_(2)
    spared.mul_(2)
    assert spared.cpu().unique().tolist() == [2] and read_unless_lost(lost) is None
    assert lost.copy_(spared).cpu().unique().tolist() == [2]


def weights_survive_a_backward_pass_that_fails_late():
    def train(device, failing_step):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1d(256), nn.Tanh()).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
        batches, raised = torch.randn(5, 8, 256).to(device).unbind(), 0
        for step, batch in enumerate(batches):
            if step == failing_step and device == "cpu":
                continue
            if step == failing_step:
                # Otherwise the failure could hit the step before, which may still be running.
                torch.tpu.synchronize()
            try:
                optimizer.zero_grad()
                loss = model(batch).square().mean()
                strict_plugin.fail("late_execution", step == failing_step)
                loss.backward()
                optimizer.step()
                loss.item()
            except RuntimeError as error:
                assert "injected" in str(error), error
                raised += 1
        assert raised == (device == "tpu" and failing_step is not None)
        return model.state_dict(), optimizer.state_dict()["state"]

    usual = numbers.delay_microseconds
    train("tpu", None)
    # With a slow device, the optimizer is recorded before the failure is known.
    for numbers.delay_microseconds, step in itertools.product((usual, 20_000), (0, 3)):
        assert_close(train("tpu", step), train("cpu", step), check_device=False)
    numbers.delay_microseconds = usual


def a_deep_model_survives_a_block_that_fails_late():
    # These weights are large enough to be donated.
    layers = [nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256)) for _ in range(24)]
    model = nn.Sequential(*layers).to("tpu", torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    x = torch.randn(2, 256).to("tpu", torch.bfloat16)

    def compute_gradients():
        optimizer.zero_grad()
        model(x).sin().sum().backward()

    for _ in range(3):
        torch.tpu.reset_metrics()
        compute_gradients()
        torch.tpu.synchronize()
        launches = torch.tpu.metrics()["executions"]
        optimizer.step()
        torch.tpu.synchronize()
    before = [weight.cpu() for weight in model.parameters()]
    assert launches > 8
    for nth in (1, launches // 2, launches - 1, launches):
        strict_plugin.fail("late_execution", nth)
        with pytest.raises(RuntimeError, match="injected"):
            compute_gradients()
            optimizer.step()
            torch.tpu.synchronize()
        settle()
        assert_close([weight.cpu() for weight in model.parameters()], before, rtol=0, atol=0)


def a_first_run_that_fails_late_goes_on_in_parts():
    x = torch.ones(7).to("tpu")
    strict_plugin.fail("late_execution", 1)
    assert (x.exp().floor() + x).sum().item() == 21


def a_failed_compilation_is_not_repeated():
    x = torch.ones(9).to("tpu")
    for step in range(3):
        torch.tpu.reset_metrics()
        strict_plugin.fail("Client_Compile", 1)
        assert (x.neg().exp().ceil() + x).sum().item() == 18
        has_compiled = numbers.calls_until_fault <= 0
        assert has_compiled == (step == 0) and torch.tpu.metrics()["executions"] == 2
    strict_plugin.fail("", 0)


def an_op_whose_padded_form_fails_runs_exact():
    torch.tpu.reset_metrics()
    for length in (11, 31, 21, 25, 27):
        x = torch.ones(length).to("tpu")
        strict_plugin.fail("Client_Compile", length == 21)
        assert x.cumsum(0).tolist() == list(range(1, length + 1))
    assert torch.tpu.metrics()["padding_failures"] == 1


def an_op_that_fits_only_without_padding_runs_exact():
    torch.tpu.reset_metrics()
    with room_for(3 * MIB):
        # A length of 130 is padded to 256, which makes the scores 4 MiB.
        for length in (131, 129, 130):
            x = torch.ones(1, 16, length, 2).to("tpu")
            out = torch.nn.functional.scaled_dot_product_attention(x, x, x)
            torch.testing.assert_close(out.cpu(), x.cpu())
    assert torch.tpu.metrics()["padding_failures"] == 1


def idle_executables_are_released():
    x = torch.ones(13).to("tpu")
    assert x.sum().item() == 13
    torch.tpu.empty_cache()
    assert numbers.live_executables == 0
    # A script that empties the cache at every step loads its programs only once more.
    for compilations in (1, 0, 0):
        torch.tpu.reset_metrics()
        assert x.sum().item() == 13
        torch.tpu.empty_cache()
        assert torch.tpu.metrics()["compilations"] == compilations

    for power in range(2, 8):
        (x**power).cpu()
    loaded = numbers.live_executables
    with room_for(MIB), pytest.raises(torch.OutOfMemoryError):
        torch.ones(MIB, device="tpu").cpu()
    assert numbers.live_executables < loaded - 3


def a_runtime_scalar_whose_upload_failed_is_uploaded_again():
    x = torch.ones(3).to("tpu")
    # The first run of a program would recover from the failure, so this line uses it up.
    (x * 6).cpu()
    strict_plugin.fail("late_upload", 1)
    with pytest.raises(RuntimeError, match="injected"):
        (x * 7).cpu()
    assert (x * 7).tolist() == [7, 7, 7]


@contextmanager
def room_for(count):
    assert_sound()
    torch.tpu.synchronize()
    usual, numbers.bytes_limit = numbers.bytes_limit, numbers.fullest_bytes_in_use + count
    yield
    numbers.bytes_limit = usual
    assert_sound()


def memory_runs_out_while_uploading():
    with room_for(6 * MIB):
        with pytest.raises(torch.OutOfMemoryError, match=r"allocate 8\.00 MiB.* 6\.00 MiB is free"):
            torch.ones(2 * MIB).to("tpu")
        # The first upload is deleted before the second starts, but the tape has yet to read it.
        totals = [torch.ones(MIB).to("tpu").sum() for _ in range(2)]
        assert [total.item() for total in totals] == [MIB, MIB]


def memory_runs_out_while_compiling():
    with room_for(6 * MIB), pytest.raises(torch.OutOfMemoryError, match=r"needs \d+ bytes"):
        torch.ones(2 * MIB, device="tpu").cpu()


def memory_runs_out_while_running():
    with room_for(6 * MIB):
        x = torch.ones(MIB).to("tpu")
        with pytest.raises(torch.OutOfMemoryError, match=r"allocate 4\.00 MiB.* 2\.00 MiB is free"):
            torch.full((MIB,), 2.0, device="tpu").cpu()
        assert x.sum().item() == MIB


def a_growing_cache_is_right_or_lost():
    cache = torch.ones(8).to("tpu")
    with room_for(MIB):
        for size in (16, 16, 16, 16, 2 * MIB):
            scratch = torch.full((size,), 7, dtype=torch.uint8, device="tpu")
            cache = torch.cat([cache, scratch.amax().float()[None]])
            if size > MIB:
                break
            assert cache[-1].item() == 7
        for _ in range(2):
            with pytest.raises(torch.OutOfMemoryError):
                cache.cpu()


def a_smaller_batch_is_found():
    from accelerate.utils import find_executable_batch_size

    torch.manual_seed(0)
    start = nn.Sequential(nn.Linear(4, 256), nn.BatchNorm1d(256), nn.Linear(256, 1))
    model, data, sizes = copy.deepcopy(start).to("tpu"), torch.randn(4096, 4), []

    def step(model, rows):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        optimizer.zero_grad()
        model(data[:rows].to(model[0].weight.device)).square().mean().backward()
        optimizer.step()

    @find_executable_batch_size(
        starting_batch_size=4096, reduce_batch_size_fn=lambda: sizes[-1] // 8
    )
    def train(rows):
        sizes.append(rows)
        step(model, rows)
        return [tensor.cpu() for tensor in (*model.parameters(), model[1].running_var)]

    with room_for(3 * MIB):
        found = train()
    step(start, 512)
    assert sizes == [4096, 512]
    assert_close(found, [*start.parameters(), start[1].running_var])


def a_step_stays_in_two_programs_when_memory_is_short():
    model = nn.Linear(256, 256).to("tpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def launches_of_a_step():
        torch.tpu.reset_metrics()
        model(torch.ones(2, 256).to("tpu")).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.tpu.synchronize()
        return torch.tpu.metrics()["executions"]

    assert [launches_of_a_step() for _ in range(3)] == [2, 1, 1]
    before = model.weight.cpu()
    with room_for(2 * MIB):
        strict_plugin.fail("late_execution", 1)
        with pytest.raises(RuntimeError, match="injected"):
            launches_of_a_step()
        settle()
    assert model.weight.cpu().equal(before)


def optional_calls_are_missing():
    (expected := Training("cpu")).run()
    for _ in range(2):
        _C.forget_executables()
        survives("", 1, expected)
    assert torch.tpu.mem_get_info()[1] > 0


@contextmanager
def interrupted(pause):
    """The block waits for as long as the plugin's pause lasts, and gets Ctrl-C meanwhile."""
    usual, pressed = getattr(numbers, pause), []

    def press():
        pressed.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    setattr(numbers, pause, FOREVER)
    threading.Timer(0.5, press).start()
    with pytest.raises(KeyboardInterrupt):
        yield
    assert time.monotonic() - pressed[0] < 1
    setattr(numbers, pause, usual)


def control_c_loses_nothing():
    for pause, length in itertools.product(
        ("compile_microseconds", "delay_microseconds"), (3, MIB)
    ):
        _C.forget_executables()
        x = torch.zeros(length).to("tpu")
        with interrupted(pause):
            x.add_(1).cpu()
        assert x.mul_(3).cpu().unique().tolist() == [3]

    weight = torch.ones(5).to("tpu").requires_grad_()
    loss = (weight * 4).sum()
    with interrupted("compile_microseconds"):
        loss.backward()
    assert weight.grad.tolist() == [4] * 5

    # Ctrl-C also works while another thread waits for the same program.
    assert (weight.grad + 1).tolist() == [5] * 5
    reader = threading.Thread(target=(weight.grad + 1).cpu)
    with interrupted("delay_microseconds"):
        reader.start()
        time.sleep(0.2)
        torch.tpu.synchronize()
    reader.join()
    assert_sound()


def the_users_signal_handlers_stay():
    heard = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: heard.append((number, x.sum().item())))
    x = torch.ones(2).to("tpu")
    for number in (signal.SIGTERM, signal.SIGINT):
        numbers.delay_microseconds = 300_000
        threading.Timer(0.1, os.kill, (os.getpid(), number)).start()
        assert x.tolist() == [1, 1]
    assert heard == [(signal.SIGTERM, 2), (signal.SIGINT, 2)]
