"""What tests of every kind share."""

import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_map_only

from torch_tpu import _C

MODES = ("fused", "per_op", "blocking")
FALLBACKS = ("warn", "error", "allow")
BUCKETS = ("on", "off", "poisoned")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
# For tests of many small programs, in which the generated code is not what is tested.
QUICK_COMPILES = (
    "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false "
    "--xla_cpu_parallel_codegen_split_count=1"
)
# For `filterwarnings`. Whether a process keeps compiling depends on the tests that it ran before.
OUR_WARNINGS_FAIL = "error:torch_tpu(?!.*keeps compiling)"


def to(device, tree):
    """Copies every tensor in a nest of lists, tuples and dicts."""
    return tree_map_only(torch.Tensor, lambda t: t.detach().to(device, copy=True), tree)


def hidden(indices, device="tpu"):
    """Indices that come out of floats on the device, so that the host cannot know them."""
    return torch.tensor(indices, dtype=torch.float32).to(device).long()


def assert_matches_cpu(function, *arguments, **tolerances):
    expected = function(*to("cpu", arguments))
    actual = function(*to("tpu", arguments))
    torch.testing.assert_close(to("cpu", actual), to("cpu", expected), equal_nan=True, **tolerances)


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
    """With "poisoned", nearly every extent is padded, with NaN and extreme integers."""
    return _setting(_C.set_buckets, BUCKETS.index(name))


def counted(name):
    return torch.tpu.metrics()[name]


def new_programs():
    return counted("compilations") + counted("disk_cache_hits")


@contextmanager
def ops_called_from_python():
    """Yields the set of those that are called through `torch.ops`, as a graph's code does."""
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


def run_python(code, **variables):
    return run_command([sys.executable, "-c", textwrap.dedent(code)], **variables)


def environment_with(**variables):
    """Has only the given TORCH_TPU_* variables, and no disk cache."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("TORCH_TPU_", "TF_"))}
    return environment | {"TORCH_TPU_CACHE_DIR": "off"} | {k: str(v) for k, v in variables.items()}


def run_command(command, **variables):
    environment = environment_with(**variables)
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    return process


def run_ranks(count, *arguments, **variables):
    """Under torchrun, with the suite's cache and no fallback."""
    usual = {name: os.environ[name] for name in ("TORCH_TPU_CACHE_DIR", "TORCH_TPU_FALLBACK")}
    usual |= {"OMP_NUM_THREADS": 1, "XLA_FLAGS": QUICK_COMPILES}
    launcher = [*TORCHRUN, "--standalone", f"--nproc-per-node={count}"]
    return run_command([*launcher, *map(str, arguments)], **usual | variables)
