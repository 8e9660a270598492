"""Seeded random programs that cross the device's features, compared with the CPU.

    python tests/mixed_programs.py FIRST_SEED COUNT [--strict-plugin]

A program is a loop whose rounds run the same random statements on inputs of changing length. Its
values stay small whole numbers, so every comparison is exact, also in 16 bits. On the strict
plugin, one round of each program also gets an injected failure.
"""

import os
import random
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress

import strict_plugin
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from support import QUICK_COMPILES, buckets, counted, hidden, mode
from torch_tpu import _C

WIDTH, ROWS, MODULUS = 8, 6, 5
ROUNDS, STATEMENTS = 5, 7
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FAILURES = ("Client_Compile", "LoadedExecutable_Execute", "late_execution", "after_donation")
# An array of this many rows is large enough to be donated.
DONATED_ROWS = 1 << 13


def mix(x, weight):
    return F.linear(x, weight).to(x.dtype) % MODULUS


def look_up_and_count(table, ids, total):
    rows = F.embedding(ids, table)
    total.copy_((total + rows.amax((0, 1))) % MODULUS)
    return rows


WORKER = ThreadPoolExecutor(1)
COMPILED = {plain: torch.compile(plain, dynamic=True) for plain in (mix, look_up_and_count)}


class Program:
    """Each statement takes a tensor `x` of shape [2, length, WIDTH], and returns the next `x`."""

    def __init__(self, seed, device):
        self.seed, self.device, self.seen = seed, device, []
        self.dtype = random.Random(seed).choice(DTYPES)
        self.source = torch.Generator().manual_seed(seed)
        shapes = {"weight": (WIDTH, WIDTH), "table": (ROWS, WIDTH), "total": (WIDTH,)}
        shapes |= {"slots": (DONATED_ROWS, WIDTH), "cache": (2, 3, WIDTH)}
        self.state = {name: self.draw(*shape) for name, shape in shapes.items()}
        self.history = []

    def draw(self, *shape):
        return torch.randint(MODULUS, shape, generator=self.source).to(self.device, self.dtype)

    def call(self, function, *arguments):
        compiles = self.choices.random() < 0.4 and self.device != "cpu"
        return (COMPILED[function] if compiles else function)(*arguments)

    def indices(self, count, limit):
        """Returns indices that are sometimes out of range, and often unknown to the host."""
        values = [self.events.randrange(limit) for _ in range(count)]
        if self.events.random() < 0.3:
            values[self.events.randrange(count)] = limit + 1
        if self.choices.random() < 0.3:
            return torch.tensor([0, *values]).to(self.device)[1:]
        return hidden(values, self.device)

    @contextmanager
    def catching_bad_indices(self):
        try:
            yield
        except IndexError:
            self.seen.append("IndexError")

    def multiply(self, x):
        low = self.choices.choice(DTYPES[:2])
        with torch.autocast(x.device.type, low, enabled=self.choices.random() < 0.5):
            return self.call(mix, x, self.state["weight"])

    def attend_to_the_cache(self, x):
        cache = self.state["cache"] = torch.cat([self.state["cache"], x[:, -1:]], 1)
        return ((x @ cache.mT) % 2 @ (cache % 2)) % MODULUS

    def write_through_a_view(self, x):
        x = x.clone()
        x.transpose(1, 2)[:, self.choices.randrange(WIDTH), 1:].add_(1)
        return x % MODULUS

    def shift(self, x):
        return F.pad(x[:, 1:].flip(1), (0, 0, 1, 0), value=2)

    def scan(self, x):
        return (x.cumsum(1) + x.amax(1, keepdim=True)) % MODULUS

    def convert(self, x):
        return (x.to(self.choices.choice(DTYPES)) * 2 % MODULUS).to(x.dtype)

    def accumulate(self, x):
        total = self.state["total"]
        total.copy_((total + x.sum(1)[0]) % MODULUS)
        return x

    def train(self, x):
        weight = self.state["weight"].detach().requires_grad_()
        recomputes = self.choices.random() < 0.5
        inputs = x % 2, weight
        y = checkpoint(F.linear, *inputs, use_reentrant=False) if recomputes else F.linear(*inputs)
        y.sum().backward()
        with torch.no_grad():
            weight.copy_((weight + weight.grad) % MODULUS)
        return x

    def look_up(self, x):
        ids = self.indices(x.size(1), ROWS).expand(2, -1)
        with self.catching_bad_indices():
            rows = self.call(look_up_and_count, self.state["table"], ids, self.state["total"])
            self.seen.append(self.state["total"].tolist())
            return (x + rows) % MODULUS
        return x

    def write_a_slot(self, x):
        slots, position = self.state["slots"], self.indices(1, DONATED_ROWS)
        cuts = self.choices.random() < 0.5
        with self.catching_bad_indices():
            slots[position] = x[0, :1]
            if cuts:
                _C.cut(_C.CutReason.MARK_STEP)
            self.seen.append(slots.float().sum().item())
        return x

    def offload(self, x):
        """Sends `x` through pinned memory, and reads that memory only after an event."""
        host = x.transpose(1, 2).to("cpu", non_blocking=True, copy=True)
        event = torch.tpu.Event(enable_timing=self.choices.random() < 0.3)
        event.record()
        x = (x + 1) % MODULUS
        if self.choices.random() < 0.5:
            event.synchronize()
            self.seen.append(host.tolist())
        return (x + host.to(self.device, non_blocking=True).transpose(1, 2)) % MODULUS

    def hand_over(self, x):
        """Another thread continues from `x`, while this one has later ops on its tape."""
        doubled = x * 2
        return (WORKER.submit(lambda: x.flip(1) + 1).result() + doubled) % MODULUS

    def read(self, x):
        self.seen.append(x[:, -1].tolist())
        return x

    KINDS = (
        *(multiply, multiply, attend_to_the_cache, write_through_a_view, shift, scan, convert),
        *(accumulate, train, look_up, look_up, write_a_slot, offload, hand_over, read),
    )

    def run_round(self, number):
        self.events = random.Random(f"{self.seed} {number}")
        self.source.manual_seed(self.events.getrandbits(32))
        x = self.draw(2, self.events.randint(2, 24), WIDTH)
        self.seen, self.history = [], []
        for position in range(STATEMENTS):
            self.remember()
            # What a statement does is the same in every round, and only its data changes.
            self.choices = random.Random(f"{self.seed} statement {position}")
            x = self.choices.choice(self.KINDS)(self, x)
        self.remember()
        self.seen.append(x.tolist())

    def remember(self):
        if self.device == "cpu":
            self.history.append({name: value.clone() for name, value in self.state.items()})


@contextmanager
def another_thread_at_work():
    """The thread reads good and bad values of its own, and must get exactly its own errors."""
    table, done = torch.arange(3.0).to("tpu"), threading.Event()

    def work():
        while not done.wait(0.02):
            bad, good = table[hidden([3])], table[hidden([2])]
            assert good.item() == 2
            with suppress(IndexError):
                bad.item()
                raise AssertionError("a bad index gave a value")

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(work)
        try:
            yield
        finally:
            done.set()
        result.result()


def settle():
    """Returns whether the device had any error left to report."""
    for count in range(10):
        with suppress(RuntimeError, IndexError):
            torch.tpu.synchronize()
            WORKER.submit(torch.tpu.synchronize).result()
            return count > 0
    raise AssertionError("the device keeps failing")


def assert_right_or_lost(program, expected):
    """After a failure, each tensor is in a state that it passed through on the CPU, or raises."""
    assert program.seen == expected.seen[: len(program.seen)]
    for name, value in program.state.items():
        try:
            value = value.cpu()
        except (RuntimeError, IndexError):
            assert name in ("cache", "slots"), f"{name} is neither new nor donated, but was lost"
        else:
            assert any(value.equal(state[name]) for state in expected.history), name


def run_failing_round(program, expected, number, rng):
    """Returns whether the failure has reached the program."""
    strict_plugin.fail(rng.choice(FAILURES), rng.randint(1, 3))
    try:
        program.run_round(number)
        has_raised = False
    except RuntimeError as error:
        assert "injected" in str(error), error
        has_raised = True
    has_raised |= settle()
    strict_plugin.fail("", 0)
    if has_raised:
        assert_right_or_lost(program, expected)
        program.state = {name: value.to("tpu") for name, value in expected.state.items()}
    return has_raised


def check(seed):
    rng = random.Random(f"{seed} setting")
    setting = rng.choice([nullcontext(), nullcontext(), buckets("poisoned"), mode("per_op")])
    is_strict = os.environ.get("TORCH_TPU_PLUGIN") == str(strict_plugin.PATH)
    failing_round = rng.randrange(ROUNDS) if is_strict else None
    expected, program = Program(seed, "cpu"), Program(seed, "tpu")
    with setting, torch._dynamo.config.patch(recompile_limit=64):
        for number in range(ROUNDS):
            expected.run_round(number)
            if number != failing_round:
                with another_thread_at_work() if rng.random() < 0.1 else nullcontext():
                    program.run_round(number)
                torch.tpu.synchronize()
            elif run_failing_round(program, expected, number, rng):
                continue
            assert program.seen == expected.seen, f"round {number}"
            for name, value in program.state.items():
                assert value.cpu().equal(expected.state[name]), f"{name} after round {number}"
    assert is_strict or counted("padding_failures") == 0


def check_all(seeds):
    warnings.filterwarnings("ignore", "torch_tpu: (a fused program failed|this job keeps)")
    for seed in seeds:
        try:
            check(seed)
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    os.environ.setdefault("XLA_FLAGS", QUICK_COMPILES)
    if "--strict-plugin" in sys.argv:
        os.environ.update(strict_plugin.VARIABLES)
    check_all(range(first, first + count))
