"""Runs a function on the CPU and on the device, and compares what comes out."""

import warnings
from dataclasses import dataclass
from functools import cache

import torch
from torch._dynamo.utils import counters
from torch.testing._comparison import default_tolerances
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from support import to

# Reading several samples at once puts them in one program, which saves most of the compile time.
SAMPLES_PER_PROGRAM = 16


@dataclass
class Tolerance:
    """A comparison uses torch.testing's default for the dtype where the default is wider."""

    rtol: float = 0
    atol: float = 0

    def __or__(self, other):
        return Tolerance(max(self.rtol, other.rtol), max(self.atol, other.atol))


def own_tolerance(info, dtype):
    """Returns the widest tolerance that the database gives this entry in any test."""
    widest = Tolerance()
    for entry in info.decorators:
        for decorator in getattr(entry, "decorators", [entry]):
            if isinstance(decorator, toleranceOverride) and dtype in decorator.d:
                widest |= Tolerance(decorator.d[dtype].rtol, decorator.d[dtype].atol)
            if isinstance(decorator, precisionOverride) and dtype in decorator.d:
                widest |= Tolerance(atol=decorator.d[dtype])
    return widest


def weights_for(results):
    """Returns uneven gradients for the results, which are the same on every device."""
    return [(torch.arange(t.numel()) % 7 / 4 - 0.5).view(t.shape).to(t) for t in results]


def compiled_for_device(function, arguments):
    """Compiles anew if the arguments are on the device. The CPU's answer stays the eager one."""
    if not any(str(getattr(a, "device", a)).startswith("tpu") for a in tree_leaves(arguments)):
        return function
    torch.compiler.reset()
    compiled = torch.compile(function, backend="tpu")

    def call(*args, **kwargs):
        counters.clear()
        results = compiled(*args, **kwargs)
        # Code that Dynamo leaves to eager mode would pass without testing the backend.
        for reason in [*counters["graph_break"], *counters["unimplemented"]][:1]:
            warnings.warn(f"torch_tpu did not get the whole graph: {reason}", stacklevel=1)
        return results

    return call


def map_leaves(function, tree):
    return tree_map(function, tree, is_leaf=lambda value: isinstance(value, torch.Size))


def moved(tree, device):
    """Copies to `device`. Unlike Tensor.to, this keeps gaps, offsets and shared storages."""
    copies = {}

    def move(value):
        if isinstance(value, torch.device | str) and str(value) == "cpu":
            return device
        if not isinstance(value, torch.Tensor) or value.is_meta:
            return value
        tensor = value.detach()
        if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
            return tensor.to(device, copy=True).requires_grad_(value.requires_grad)
        storage = tensor.untyped_storage()
        if (storage, tensor.dtype) not in copies:
            is_whole = tensor.is_contiguous() and tensor.nbytes == storage.size()
            whole = tensor if is_whole else tensor.new_empty(0).set_(storage)
            copies[storage, tensor.dtype] = whole.to(device, copy=True)
        view = copies[storage, tensor.dtype].as_strided(
            tensor.shape, tensor.stride(), tensor.storage_offset()
        )
        return view.detach().requires_grad_(value.requires_grad)

    return map_leaves(move, tree)


def widened(value):
    if isinstance(value, torch.Tensor | torch.dtype):
        dtype = getattr(value, "dtype", value)
        if dtype.is_floating_point or dtype.is_complex:
            wide = torch.complex128 if dtype.is_complex else torch.float64
            if value is dtype:
                return wide
            return value.detach().to(wide).requires_grad_(value.requires_grad)
    return value


def metadata(tree):
    return tree_map_only(torch.Tensor, lambda t: (tuple(t.shape), t.dtype), tree_leaves(tree))


def assert_close(actual, expected, precise, tolerance):
    """Each element must agree with the CPU, or else with the CPU in double precision."""
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    assert len(actual) == len(expected)
    for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(wanted, torch.Tensor | float | complex):
            assert got == wanted, f"{got} != {wanted}"
            continue
        got, wanted = torch.as_tensor(got), torch.as_tensor(wanted)
        assert metadata(got) == metadata(wanted), f"{metadata(got)} != {metadata(wanted)}"
        if wanted.layout != torch.strided:
            assert got.layout == wanted.layout
            got, wanted = got.to_dense(), wanted.to_dense()
        is_exact = not (wanted.is_floating_point() or wanted.is_complex())
        bounds = Tolerance() if is_exact else tolerance | Tolerance(*default_tolerances(wanted))
        limits = {"rtol": bounds.rtol, "atol": bounds.atol, "equal_nan": True}
        agrees = torch.isclose(got, wanted, **limits)
        if not agrees.all() and not is_exact and (better := precise()):
            better = torch.as_tensor(better[position]).detach().to(wanted.dtype)
            wanted = torch.where(torch.isclose(got, better, **limits), better, wanted)
        torch.testing.assert_close(got, wanted, **limits)


class Comparison:
    """One sample: `function(*arguments)` on both devices. Only `check` reads the results."""

    def __init__(self, function, arguments):
        self.function, self.arguments = function, arguments
        state = torch.get_rng_state()
        try:
            self.expected = to("cpu", function(*moved(arguments, "cpu")))
        except Exception:
            self.expected = None  # The CPU has no answer to hold the device to.
            return
        self.is_random = not torch.equal(state, torch.get_rng_state())
        self.actual = function(*moved(arguments, "tpu"))
        for leaf in tree_leaves(self.actual):
            assert not torch.is_tensor(leaf) or leaf.is_tpu or not self.has_input(), (
                "left the device"
            )

    def has_input(self):
        return any(map(torch.is_tensor, tree_leaves(self.arguments)))

    def precise(self):
        try:
            return tree_leaves(self.function(*map_leaves(widened, moved(self.arguments, "cpu"))))
        except Exception:
            return None

    def check(self, tolerance, values):
        actual = to("cpu", self.actual)
        if self.is_random or not values:
            assert metadata(actual) == metadata(self.expected)
        else:
            assert_close(actual, self.expected, cache(self.precise), tolerance)


def compare_all(function, samples, tolerance, values=True, per_program=SAMPLES_PER_PROGRAM):
    """Returns how many samples the CPU had an answer for. Random results compare by shape."""
    compared = 0
    for start in range(0, len(samples), per_program):
        batch = [Comparison(function, s) for s in samples[start : start + per_program]]
        for index, comparison in enumerate(batch, start):
            if comparison.expected is None:
                continue
            try:
                comparison.check(tolerance, values)
            except AssertionError as error:
                error.add_note(f"sample {index}: {metadata(comparison.arguments[1:])}")
                raise
            compared += 1
    return compared
