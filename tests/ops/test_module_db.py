"""PyTorch's own database of modules, forward and backward, against the CPU."""

import copy
import random

import pytest
import torch
from compare import compare_all, compiled_for_device, own_tolerance, weights_for
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves

from support import OUR_WARNINGS_FAIL

# A compiled graph warns if it cannot run as one program.
pytestmark = pytest.mark.filterwarnings("ignore", OUR_WARNINGS_FAIL)


def run(module, device, dtype, args, kwargs, compile=False):
    """Returns the outputs, all gradients, and the buffers that the module keeps."""
    module = copy.deepcopy(module).to(device, dtype)
    call = compiled_for_device(module, device) if compile else module
    outputs = [t for t in tree_leaves(call(*args, **kwargs)) if torch.is_tensor(t)]
    inputs = [*module.parameters(), *tree_leaves((args, kwargs))]
    inputs = [t for t in inputs if getattr(t, "requires_grad", False)]
    ends = [t for t in outputs if t.requires_grad]
    grads = ends and torch.autograd.grad(ends, inputs, weights_for(ends), materialize_grads=True)
    # Without gradients, some modules take a path of their own.
    with torch.no_grad():
        inference = [t for t in tree_leaves(call(*args, **kwargs)) if torch.is_tensor(t)]
    return outputs, grads, inference, list(module.buffers())


def prepared(sample, info, training):
    made, given = sample.constructor_input, sample.forward_input
    module = info.module_cls(*made.args, **made.kwargs).train(training)
    if info.is_lazy:
        module(*given.args, **given.kwargs)
    return module, "cpu", torch.float32, given.args, given.kwargs


def pytest_generate_tests(metafunc):
    cases = []
    for info in module_db:
        modes = ["train", "eval", "compiled_module"]
        if not metafunc.config.getoption("--sweep"):
            modes = [random.Random(info.name).choice(modes)]
        cases += [pytest.param(info, mode, id=f"{info.name}-{mode}") for mode in modes]
    metafunc.parametrize(("info", "mode"), cases)


def test_module(sweep, info, mode):
    training, compile = mode != "eval", mode == "compiled_module"
    samples = info.module_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=True, training=training
    )
    samples = [sample for sample in samples if sample.forward_input is not None]
    # Each part of a broken graph is compiled, which takes seconds a sample.
    breaks = sweep.expected(info.name, mode) == "graph break"
    samples = sweep.pick(info.name, samples, limit=8 if breaks else None)
    samples = [(*prepared(sample, info, training), compile) for sample in samples]
    tolerance = own_tolerance(info, torch.float32)
    sweep.run(info.name, mode, lambda wider: compare_all(run, samples, tolerance | wider))
