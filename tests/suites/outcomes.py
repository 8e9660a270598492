"""A pytest plugin that narrows another project's suite to our subset, and records each outcome."""

import gc
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from suites import SUITES

import torch_tpu  # noqa: F401


class Test(NamedTuple):
    name: str
    function: tuple


def pytest_addoption(parser):
    parser.addoption("--suite", choices=SUITES)
    parser.addoption("--outcomes", type=Path, help="the file that gets a line for each test")
    parser.addoption("--leave-out", type=Path, help="a JSON list of tests that are not to run")


def name_of(node_id):
    """Returns a name that is the same on every device. PyTorch puts the device into its names."""
    if "PYTORCH_TESTING_DEVICE_ONLY_FOR" not in os.environ:
        return node_id
    name = re.sub("(CPU|PRIVATEUSE1|TPU)::", "DEVICE::", node_id)
    return re.sub("_(cpu|tpu)(?=_|$)", "", name)


def function_of(item):
    # PyTorch's wrappers keep the name of the function that they repeat.
    return item.parent.nodeid, getattr(item.obj, "__name__", item.name)


def pytest_collection_modifyitems(config, items):
    tests = [Test(name_of(item.nodeid), function_of(item)) for item in items]
    chosen = SUITES[config.getoption("--suite")].choose(tests)
    chosen -= set(json.loads(config.getoption("--leave-out").read_text()))
    items[:] = [item for item, test in zip(items, tests, strict=True) if test.name in chosen]


def pytest_collection_finish():
    # Many tests run the garbage collector, which need not scan the other tests each time.
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Notes whether a test used the device, and makes its late errors its own."""
    before = torch.tpu.metrics()
    try:
        return (yield)
    finally:
        item.user_properties.append(("uses_device", torch.tpu.metrics() != before))
        torch.tpu.synchronize()


class Recorder:
    def __init__(self, path):
        self.path = path
        self.failed = set()

    def pytest_collectreport(self, report):
        # The file's tests would otherwise look as if the suite had skipped them.
        if report.failed:
            pytest.exit(f"{report.nodeid} cannot be collected: {report.longreprtext}")

    def pytest_runtest_logreport(self, report):
        # A test reports once for each subtest, and any failure among those stands.
        if report.nodeid in self.failed or (report.when != "call" and report.passed):
            return
        if report.failed:
            self.failed.add(report.nodeid)
        line = {
            "name": name_of(report.nodeid),
            "outcome": report.outcome,
            "uses_device": dict(report.user_properties).get("uses_device", False),
            "seconds": round(report.duration, 1),
            "message": report.longreprtext[-3000:],
        }
        with self.path.open("a") as file:
            print(json.dumps(line), file=file)


def pytest_configure(config):
    # Only the controller records, because it also hears of a worker that crashed.
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder(config.getoption("--outcomes")))
