"""Holds each check of the sweep to exceptions.toml, and records the check's outcome."""

import json
import random
import tomllib
import warnings
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import torch
from compare import Tolerance

from support import counted, fallback
from torch_tpu import _C

ROWS = tomllib.loads(Path(__file__).with_name("exceptions.toml").read_text())["row"]
INSTRUCTIONS = torch.backends.cpu.get_cpu_capability()
EXCEPTIONS = [row for row in ROWS if row.get("only_with", INSTRUCTIONS) == INSTRUCTIONS]


def find_exception(entry, check):
    def matches(name, patterns):
        return any(fnmatchcase(name, pattern) for pattern in patterns.split())

    rows = (r for r in EXCEPTIONS if matches(entry, r["entries"]) and matches(check, r["checks"]))
    return next(rows, {"outcome": "passes"})


def passes(attempt):
    try:
        attempt(Tolerance())
        torch.tpu.synchronize()
    except Exception:
        with suppress(Exception):
            torch.tpu.synchronize()
        return False
    return True


@dataclass
class Sweep:
    is_whole: bool
    folder: Path | None

    def pick(self, entry, samples, limit=None):
        """Returns at most `limit` samples, or two in a slice. The choice never changes."""
        samples = list(samples)
        count = min(len(samples), (limit or len(samples)) if self.is_whole else 2)
        chosen = random.Random(entry).sample(range(len(samples)), count)
        return [samples[index] for index in sorted(chosen)]

    def expected(self, entry, check):
        return find_exception(entry, check)["outcome"]

    def run(self, entry, check, attempt, **facts):
        """`attempt(tolerance)` raises, or returns how many samples it compared."""
        row = find_exception(entry, check)
        outcome = "unexpected"
        # A compiled graph is made of the functions that the eager checks have saved.
        if self.folder and not check.startswith("compiled"):
            programs = self.folder / "programs" / entry
            programs.mkdir(parents=True, exist_ok=True)
            _C.save_programs_in(str(programs))
        try:
            outcome = self.hold_to(row, attempt)
        finally:
            if self.folder:
                _C.save_programs_in(None)
                self.folder.mkdir(parents=True, exist_ok=True)
                record = {"entry": entry, "check": check, "outcome": outcome, **facts}
                with (self.folder / "outcomes.jsonl").open("a") as file:
                    print(json.dumps(record), file=file)
        if outcome == "fails":
            pytest.xfail(row["reason"])
        if outcome == "no samples":
            pytest.skip("the CPU has no answer for any sample")

    def hold_to(self, row, attempt):
        outcome = row["outcome"]
        # A slice may leave out the very samples that a row is about.
        if outcome != "passes" and self.is_whole:
            assert not passes(attempt), "this passes now: remove it from exceptions.toml"
        if outcome == "unsupported":
            with pytest.raises((NotImplementedError, TypeError), match="tpu"):
                attempt(Tolerance())
        elif outcome != "fails":
            with fallback("allow" if outcome == "fallback" else "error"), warnings.catch_warnings():
                if outcome in ("fallback", "op by op", "graph break"):
                    warnings.simplefilter("ignore")
                compared = attempt(Tolerance(row.get("tolerance", 0), row.get("tolerance", 0)))
            assert outcome != "fallback" or not self.is_whole or counted("cpu_fallbacks")
            return outcome if compared else "no samples"
        return outcome


@pytest.fixture
def sweep(request):
    return Sweep(request.config.getoption("--sweep"), request.config.getoption("--record"))
