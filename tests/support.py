"""Comparisons with the CPU, the device's settings, and new processes, for all tests."""

import copy
import math
import os
import re
import socket
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_map_only

from torch_tpu import _C

# The setters of `_C` take a name's position here. test_startup.py checks the order.
MODES = ("fused", "per_op", "blocking")
FALLBACKS = ("warn", "error", "allow")
BUCKETS = ("on", "off", "poisoned")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
TIMEOUT_SECONDS = 300
# Most tests run each program only a few times, so LLVM's optimizations cost more than they save.
QUICK_COMPILES = (
    "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false "
    "--xla_cpu_parallel_codegen_split_count=1"
)
# For `filterwarnings`. The "keeps compiling" warning is exempt, as earlier tests can cause it.
OUR_WARNINGS_FAIL = "error:torch_tpu(?!.*keeps compiling)"


def to(device, tree):
    """Copies every tensor in a nest of lists, tuples and dicts."""
    return tree_map_only(torch.Tensor, lambda t: t.detach().to(device, copy=True), tree)


def hidden(indices, device="tpu"):
    """Returns indices that the device computes from floats, so that the host cannot check them."""
    return torch.tensor(indices, dtype=torch.float32).to(device).long()


def assert_matches_cpu(function, *arguments, **tolerances):
    expected = function(*to("cpu", arguments))
    actual = function(*to("tpu", arguments))
    torch.testing.assert_close(to("cpu", actual), to("cpu", expected), equal_nan=True, **tolerances)


def on_both_devices(run, model):
    """Returns `run(copy, device)` for a copy of `model` on the device, and for one on the CPU."""
    return [to("cpu", run(copy.deepcopy(model).to(device), device)) for device in ("tpu", "cpu")]


def train_with_sgd(model, compute_loss, steps, lr):
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for _ in range(steps):
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()


def reset_accelerate():
    """Accelerate keeps its first choice of device and precision for the rest of the process."""
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


def with_gradients(function):
    """Makes a function also return the gradients of its floating arguments."""

    def both(*arguments):
        leaves = [a for a in arguments if torch.is_tensor(a) and a.is_floating_point()]
        for leaf in leaves:
            leaf.requires_grad_()
        result = function(*arguments)
        weights = torch.linspace(-1, 2, result.numel()).view(result.shape).to(result)
        return result, torch.autograd.grad(result, leaves, weights)

    return both


@contextmanager
def _setting(setter, value):
    previous = setter(value)
    try:
        yield
    finally:
        setter(previous)


def mode(name):
    return _setting(_C.set_mode, MODES.index(name))


def fallback(name):
    return _setting(_C.set_fallback, FALLBACKS.index(name))


def buckets(name):
    """With "poisoned", nearly every dimension is padded, with NaN and extreme integers."""
    return _setting(_C.set_buckets, BUCKETS.index(name))


def mesh_variables(shape):
    """Returns the variables for a mesh of the CPU plugin's devices. "all" has eight."""
    sizes = [int(size) for size in re.findall(r"=(\d+)", shape)]
    return {"TORCH_TPU_MESH": shape, "TORCH_TPU_CPU_DEVICES": str(math.prod(sizes or [8]))}


def split_small_arrays():
    """Makes a mesh split arrays of any size, so that quick tests run on shards."""
    _C.set_least_large_elements(2)


def counted(name):
    return torch.tpu.metrics()[name]


def new_programs():
    return counted("compilations") + counted("disk_cache_hits")


@contextmanager
def ops_called_from_python():
    """Yields a set that collects the name of each op that is called through `torch.ops`."""
    called = set()

    def note(frame, event, _):
        op = frame.f_locals.get("self")
        if (
            event == "call"
            and frame.f_code.co_name == "__call__"
            and isinstance(op, torch._ops.OpOverload)
        ):
            called.add(op.name())

    sys.setprofile(note)
    try:
        yield called
    finally:
        sys.setprofile(None)


def environment_with(**variables):
    """Returns this environment without its TORCH_TPU_* variables, and with the disk cache off."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("TORCH_TPU_", "TF_"))}
    environment |= {"TORCH_TPU_CACHE_DIR": "off", "GLOO_SOCKET_IFNAME": "lo"}
    return environment | {k: str(v) for k, v in variables.items()}


def suite_variables():
    """Returns the variables that give a new process the suite's disk cache, and no fallback."""
    inherited = {name: os.environ[name] for name in ("TORCH_TPU_CACHE_DIR", "TORCH_TPU_FALLBACK")}
    # Counts of programs must not depend on the shapes that other tests have left in the cache.
    return inherited | {"TORCH_TPU_CACHE_SHAPES": "off"}


def run_command(command, status=0, **variables):
    process = subprocess.run(
        list(map(str, command)),
        env=environment_with(**variables),
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert process.returncode == status, process.stdout + process.stderr
    return process


def run_python(code, status=0, **variables):
    """Starts a new interpreter. `forking.fork_python` is seconds faster, where a fork will do."""
    return run_command([sys.executable, "-c", textwrap.dedent(code)], status, **variables)


def run_ranks(count, *arguments, **variables):
    """Starts torchrun. `forking.fork_ranks` is much faster, where forks will do."""
    launcher = [*TORCHRUN, "--standalone", f"--nproc-per-node={count}"]
    usual = suite_variables() | {"OMP_NUM_THREADS": 1}
    return run_command([*launcher, *arguments], **usual | variables)


def loopback_store():
    """Starts the server of a TCPStore. Left to itself, a store would listen on every interface."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    return torch.distributed.TCPStore(
        host, port, is_master=True, master_listen_fd=listener.detach()
    )


def unshare(*namespaces):
    """Returns the start of a command that runs in new namespaces, such as "net" or "mount"."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", *(f"--{name}" for name in namespaces), *as_root]
