"""Sets the variables that the whole suite runs under, before the device first reads them."""

import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import strict_plugin

os.environ["TORCH_TPU_FALLBACK"] = "error"
os.environ.setdefault("TORCH_TPU_CPU_DEVICES", "2")
os.environ.setdefault("TORCH_TPU_CACHE_DIR", str(Path(__file__).parents[1] / "build" / "cache"))

import torch
import tpu_compiler

from support import BUCKETS, buckets


def pytest_addoption(parser):
    parser.addoption("--sweep", action="store_true", help="run all of tests/ops, not a slice")
    parser.addoption("--record", type=Path, help="a folder for the sweep's outcomes and programs")
    parser.addoption("--buckets", choices=BUCKETS, default="on", help="how to pad shapes")
    parser.addoption("--strict-plugin", action="store_true", help="run on the strict plugin")


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and so would the processes that test it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if config.getoption("--strict-plugin"):
        os.environ.update(strict_plugin.VARIABLES)


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_libtpu") and (obstacle := tpu_compiler.obstacle()):
        pytest.skip(obstacle)


def pytest_terminal_summary(terminalreporter):
    # Without this, a pass would seem to say that the programs compile for a TPU.
    if obstacle := tpu_compiler.obstacle():
        terminalreporter.write_line(f"NOTHING WAS COMPILED FOR A TPU. {obstacle}", yellow=True)


@pytest.fixture(autouse=True)
def fresh_device(request):
    torch.manual_seed(0)
    # Some of PyTorch's samples draw from these.
    random.seed(0)
    np.random.seed(0)
    torch.tpu.reset_metrics()
    with buckets(request.config.getoption("--buckets")):
        yield
    # An error that the device has yet to report belongs to this test, not to the next.
    torch.tpu.synchronize()
    # Running the exact program instead keeps a user's job alive, but must not hide a broken rule.
    assert torch.tpu.metrics()["padding_failures"] == 0
    if request.config.getoption("--strict-plugin"):
        assert strict_plugin.numbers().violations == 0
