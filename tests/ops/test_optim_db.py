"""PyTorch's own database of optimizers, in each of their forms, against the CPU."""

import pytest
import torch
from compare import compare_all, own_tolerance
from torch.testing._internal.common_optimizers import optim_db

pytestmark = pytest.mark.filterwarnings("ignore")

STEPS = 4
FORMS = {
    "default": {},
    "loop": {"foreach": False},
    "foreach": {"foreach": True},
    "fused": {"fused": True},
}
CASES = [
    pytest.param(info, form, id=f"{info.name}-{form}")
    for info in optim_db
    for form in FORMS
    if info.name != "SparseAdam"
    and (form == "default" or next(iter(FORMS[form])) in info.supported_impls)
]


def descend(optimizer_class, options, starts, targets):
    parameters = [start.clone().requires_grad_() for start in starts]
    optimizer = optimizer_class(parameters, **options)

    def closure():
        optimizer.zero_grad()
        loss = sum((p - t).square().cosh().sum() for p, t in zip(parameters, targets, strict=True))
        loss.backward()
        return loss

    for _ in range(STEPS):
        optimizer.step(closure)
    return parameters


@pytest.mark.parametrize(("info", "form"), CASES)
def test_optimizer(sweep, info, form):
    starts, targets = ([torch.rand(3, 4), torch.rand(4, 3)] for _ in range(2))
    samples = [
        (info.optim_cls, sample.kwargs | FORMS[form], starts, targets)
        for sample in sweep.pick(info.name, info.optim_inputs_func(device="cpu"))
    ]
    tolerance = own_tolerance(info, torch.float32)
    sweep.run(f"optim.{info.name}", form, lambda w: compare_all(descend, samples, tolerance | w))
