"""Sets the variables that the whole suite runs under, before the device first reads them."""

import gc
import inspect
import os
import signal
from pathlib import Path

import pytest
import strict_plugin
from lanes import recent_xla

os.environ["TORCH_TPU_FALLBACK"] = "error"
os.environ.setdefault("TORCH_TPU_CPU_DEVICES", "2")
os.environ.setdefault("TORCH_TPU_CACHE_DIR", str(Path(__file__).parents[1] / "build" / "cache"))
# Counts of programs must not depend on the shapes that earlier tests have left in the cache.
os.environ["TORCH_TPU_CACHE_SHAPES"] = "off"

import tpu_compiler
from fresh_device import call_on_a_fresh_device, fresh_device

from forking import fork
from support import (
    BUCKETS,
    QUICK_COMPILES,
    buckets,
    mesh_variables,
    reset_accelerate,
    split_small_arrays,
)

os.environ.setdefault("XLA_FLAGS", QUICK_COMPILES)


def pytest_addoption(parser):
    parser.addoption("--sweep", action="store_true", help="run all ops and lanes, not a slice")
    parser.addoption("--record", type=Path, help="a folder for the sweep's outcomes and programs")
    parser.addoption("--buckets", choices=BUCKETS, default="on", help="how to pad shapes")
    parser.addoption("--strict-plugin", action="store_true", help="run on the strict plugin")
    parser.addoption("--recent-xla", action="store_true", help="run on a recent CPU plugin")
    parser.addoption("--mesh", help="run on a mesh, such as data=10, and split nearly every array")


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and the processes that test Ctrl-C would too.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if config.getoption("--strict-plugin"):
        os.environ.update(strict_plugin.VARIABLES)
    if config.getoption("--recent-xla"):
        if obstacle := recent_xla.obstacle():
            raise pytest.UsageError(obstacle)
        os.environ.update(recent_xla.variables())
    if shape := config.getoption("--mesh"):
        os.environ.update(mesh_variables(shape))
        split_small_arrays()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # Collection makes millions of lasting objects, which the garbage collector need not scan.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    # The many short operator tests go last, so that all workers finish at about the same time.
    items.sort(key=lambda item: item.path.parent.name == "ops")


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_libtpu") and (obstacle := tpu_compiler.obstacle()):
        pytest.skip(obstacle)


def pytest_terminal_summary(terminalreporter):
    # Without this line, a passing run would suggest that the programs compile for a TPU.
    if obstacle := tpu_compiler.obstacle():
        terminalreporter.write_line(f"NOTHING WAS COMPILED FOR A TPU. {obstacle}", yellow=True)


def device_options(config):
    return config.getoption("--buckets"), config.getoption("--strict-plugin")


@pytest.fixture(autouse=True)
def on_a_fresh_device(request):
    with fresh_device(*device_options(request.config)):
        yield


@pytest.fixture
def exact_shapes():
    """For a test that counts executions. Earlier tests' shapes could otherwise start padding."""
    with buckets("off"):
        yield


@pytest.fixture
def no_garbage():
    """For a test that counts memory. Reference cycles could still hold earlier tests' tensors."""
    gc.collect()


@pytest.fixture
def fresh_accelerate():
    yield
    reset_accelerate()


def pytest_pyfunc_call(pyfuncitem):
    """Runs a test that is marked `alone`, `optimized` or `mesh` in a new process."""
    is_optimized, mesh = map(pyfuncitem.get_closest_marker, ("optimized", "mesh"))
    if not (is_optimized or mesh or pyfuncitem.get_closest_marker("alone")):
        return None
    test = pyfuncitem.function
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    variables = {name: value for name, value in os.environ.items() if name.startswith("TORCH_TPU_")}
    # XLA reads its flags only once in a process.
    if is_optimized:
        variables["XLA_FLAGS"] = ""
    bucket_mode, is_strict = device_options(pyfuncitem.config)
    if "exact_shapes" in pyfuncitem.fixturenames:
        bucket_mode = "off"
    splits_small = bool(pyfuncitem.config.getoption("--mesh"))
    if mesh:
        variables |= mesh_variables(*mesh.args)
        splits_small = mesh.kwargs.get("small", False)
        if mesh.kwargs.get("strict"):
            variables |= strict_plugin.VARIABLES
            is_strict = True
    options = bucket_mode, is_strict
    fork(call_on_a_fresh_device, test, arguments, options, splits_small, **variables)
    return True
