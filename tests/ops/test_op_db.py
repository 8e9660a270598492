"""PyTorch's own database of operators and their samples, against the CPU."""

import random
from collections import defaultdict
from contextlib import suppress

import pytest
import torch
from compare import (
    SAMPLES_PER_PROGRAM,
    compare_all,
    compiled_for_device,
    moved,
    own_tolerance,
    weights_for,
)
from torch.testing._internal import common_methods_invocations, common_utils, opinfo
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from support import OUR_WARNINGS_FAIL, buckets
from torch_tpu import _C

# A compiled graph warns if it cannot run as one program.
pytestmark = pytest.mark.filterwarnings("ignore", OUR_WARNINGS_FAIL)

OTHER_DTYPES = ["bfloat16", "float16", "float64", "int64", "int32", "uint8", "bool", "complex64"]
# Only float32 runs all of an entry's samples, of which there can be thousands.
SAMPLE_LIMIT = 16
VARIANT_SAMPLE_LIMIT = 4
DECOMPOSED = {name for name, is_decomposed in _C.registered_overloads().items() if is_decomposed}

# Without this wrapper, the state of the CPU's generator tells which samples are random.
common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
# Each list of samples would search the stack for a unittest case, which takes longer than a test.
common_utils.extract_test_fn = opinfo.core.extract_test_fn = lambda: None


def name_of(op):
    return f"{op.name}.{op.variant_test_name}" if op.variant_test_name else op.name


def supports(op, dtype):
    return dtype in op.supported_dtypes("cpu")


def samples_of(op, dtype, **options):
    return op.sample_inputs("cpu", dtype, set_seed=False, **options)


def unpacked(op, sample):
    args = sample.args
    if op.name == "tensor_split":  # The split points must be on the CPU, whatever the device.
        args = tree_map_only(torch.Tensor, torch.Tensor.tolist, args)
    return op, sample.input, args, sample.kwargs, sample.output_process_fn_grad


def forward(op, x, args, kwargs, canonical):
    """`canonical` removes what is not unique, such as the signs of eigenvectors."""
    return canonical(op(x, *args, **kwargs))


def gradient(op, x, args, kwargs, canonical):
    inputs = [t for t in tree_leaves((x, args, kwargs)) if getattr(t, "requires_grad", False)]
    results = tree_leaves(forward(op, x, args, kwargs, canonical))
    results = [t for t in results if getattr(t, "requires_grad", False)]
    return torch.autograd.grad(results, inputs, weights_for(results), materialize_grads=True)


def into_out(op, x, args, kwargs, canonical):
    """Writes once to tensors with gaps, and once to tensors that need resizing."""
    results = op(x, *args, **kwargs)
    gapped = tree_map_only(torch.Tensor, lambda t: t.new_zeros(*t.shape, 2)[..., 1], results)
    empty = tree_map_only(torch.Tensor, lambda t: t.new_empty(0), results)
    for out in (gapped, empty):
        op(x, *args, **kwargs, out=out)
    return canonical(gapped), canonical(empty)


def in_place(op, x, args, kwargs, canonical):
    op.inplace_variant(x, *args, **kwargs)
    return x


def strides(op, x, args, kwargs, canonical):
    """Returns the results' strides for the sample, and for a copy in the opposite memory order."""

    def reversed_in_memory(tensor):
        order = list(reversed(range(tensor.dim())))
        return tensor.permute(order).contiguous().permute(order)

    def significant(tensor):
        pairs = zip(tensor.shape, tensor.stride(), strict=True)
        return str([stride for size, stride in pairs if size > 1 and tensor.numel() > 0])

    results = [op(x, *args, **kwargs)]
    results.append(op(tree_map_only(torch.Tensor, reversed_in_memory, x), *args, **kwargs))
    return [significant(t) for t in tree_leaves(results) if torch.is_tensor(t)]


def compiled(*samples):
    op, calls = samples[0][0].op, [sample[1:4] for sample in samples]

    def function(calls):
        return [op(x, *args, **kwargs) for x, args, kwargs in calls]

    results = compiled_for_device(function, calls)(calls)
    return [canonical(result) for (*_, canonical), result in zip(samples, results, strict=True)]


def grouped(samples, size):
    """Groups samples that are compared in the same way. One graph for each group saves time."""
    kinds = defaultdict(list)
    for sample in samples:
        state = torch.get_rng_state()
        with suppress(Exception):  # The CPU has no answer.
            forward(*moved(sample, "cpu"))
            is_random = not torch.equal(state, torch.get_rng_state())
            kinds[is_random, any(map(torch.is_tensor, tree_leaves(sample)))].append(sample)
    return [kind[at : at + size] for kind in kinds.values() for at in range(0, len(kind), size)]


VARIANTS = {
    "out": (into_out, lambda op: op.supports_out),
    "in_place": (in_place, lambda op: op.inplace_variant is not None),
    "noncontiguous": (forward, lambda op: True),
    "strides": (strides, lambda op: True),
}


def uses_decomposition(samples):
    called = set()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            called.add(function.__name__.removesuffix(".default"))
            return function(*args, **(kwargs or {}))

    for sample in samples:
        arguments = moved(sample, "cpu")
        with suppress(Exception), Spy():
            forward(*arguments)
    return bool(called & DECOMPOSED)


def check(sweep, op, name, function, samples, dtype=torch.float32, **facts):
    def attempt(wider):
        tolerance = own_tolerance(op, dtype) | wider
        # Each sample is six factorizations. Several float64 samples take libtpu 15 GB.
        is_heavy = op.name.endswith("_lowrank") and dtype == torch.float64
        per_program = 1 if is_heavy else SAMPLES_PER_PROGRAM
        values = not getattr(op, "has_nondeterministic_output", False)
        return compare_all(function, samples, tolerance, values, per_program)

    sweep.run(name_of(op), name, attempt, **facts)


def pick(sweep, op, samples, limit=None):
    return [unpacked(op, sample) for sample in sweep.pick(name_of(op), samples, limit)]


def pytest_generate_tests(metafunc):
    """A slice runs every entry in float32, on its errors, and in one of the other checks."""
    name = metafunc.function.__name__
    cases = []
    for op in op_db:
        checks = [("test_dtype", d) for d in OTHER_DTYPES if supports(op, getattr(torch, d))]
        if supports(op, torch.float32) and "sparse" not in op.name:
            checks += [("test_variant", v) for v, (_, applies) in VARIANTS.items() if applies(op)]
            checks += [("test_compiled", "compiled")]
            checks += [("test_gradient", "gradient")] * op.supports_autograd
            if not metafunc.config.getoption("--sweep"):
                checks += [("test_padded", "gradient" if op.supports_autograd else "float32")] * 2
        if checks and not metafunc.config.getoption("--sweep"):
            checks = [random.Random(name_of(op)).choice(checks)]
        checks += [("test_float32", "float32")] * supports(op, torch.float32)
        checks += [("test_errors", "errors")] * (op.error_inputs_func is not None)
        cases += [
            pytest.param(op, c, id=f"{name_of(op)}-{c}") for test, c in checks if test == name
        ]
    metafunc.parametrize(("op", "name"), cases)


def test_float32(sweep, op, name):
    samples = pick(sweep, op, samples_of(op, torch.float32))
    decomposed = bool(sweep.folder) and uses_decomposition(samples[:SAMPLE_LIMIT])
    check(sweep, op, name, forward, samples, decomposed=decomposed)


def test_dtype(sweep, op, name):
    dtype = getattr(torch, name)
    check(sweep, op, name, forward, pick(sweep, op, samples_of(op, dtype), SAMPLE_LIMIT), dtype)


def test_gradient(sweep, op, name):
    samples = samples_of(op, torch.float32, requires_grad=True)
    check(sweep, op, name, gradient, pick(sweep, op, samples, SAMPLE_LIMIT))


def test_variant(sweep, op, name):
    samples = samples_of(op, torch.float32)
    if name == "noncontiguous":
        samples = (sample.noncontiguous() for sample in samples)
    if name == "in_place":
        samples = (sample for sample in samples if not sample.broadcasts_input)
    check(sweep, op, name, VARIANTS[name][0], pick(sweep, op, samples, VARIANT_SAMPLE_LIMIT))


def test_compiled(sweep, op, name):
    # A graph break would leave all the samples of its group to eager code.
    breaks = sweep.expected(name_of(op), name) == "graph break"
    samples = pick(sweep, op, samples_of(op, torch.float32), SAMPLE_LIMIT if breaks else None)
    check(sweep, op, name, compiled, grouped(samples, 1 if breaks else SAMPLES_PER_PROGRAM))


def test_padded(sweep, op, name):
    """`make test-padding` pads the whole sweep in this way."""
    with buckets("poisoned"):
        (test_gradient if name == "gradient" else test_float32)(sweep, op, name)


def raised(sample, device):
    op, x, args, kwargs, _ = moved(sample, device)
    try:
        op(x, *args, **kwargs)
        torch.tpu.synchronize()
    except Exception as error:
        return error
    return None


def test_errors(sweep, op, name):
    samples = [unpacked(op, error.sample_input) for error in op.error_inputs("cpu")]

    def attempt(_):
        for index, sample in enumerate(samples):
            if expected := raised(sample, "cpu"):
                actual = raised(sample, "tpu")
                assert type(actual) is type(expected), f"sample {index}: {actual!r}, {expected!r}"
        return len(samples)

    sweep.run(name_of(op), name, attempt)
