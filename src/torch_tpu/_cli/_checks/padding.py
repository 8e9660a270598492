"""Checks that padding changes neither values, gradients nor random numbers."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torch_tpu import _C, _tpu
from torch_tpu._cli._checks import Skipped

# These are the positions in the extension's enums. POISONED pads nearly every dimension, with NaN.
FUSED = 0
ON, OFF, POISONED = range(3)


def _require_padding() -> None:
    if _C.set_mode(FUSED) != FUSED or _C.set_buckets(ON) == OFF:
        raise Skipped("your settings turn padding off")


def _require_no_retreat() -> None:
    assert _tpu.metrics()["padding_failures"] == 0, "a padded op failed, and ran with exact shapes"


def values() -> None:
    def step(x: Tensor, weight: Tensor) -> list[Tensor]:
        weight = weight.clone().requires_grad_()
        hidden = F.layer_norm(x @ weight, (8,))
        loss = ((hidden @ hidden.t()).softmax(1) @ hidden).square().mean()
        loss.backward()
        assert weight.grad is not None
        return [t.cpu() for t in (loss.detach(), weight.grad, hidden.detach().amax(0))]

    def compare(length: int) -> None:
        x, weight = torch.randn(length, 8), torch.randn(8, 8)
        assert_close(step(x.to("tpu"), weight.to("tpu")), step(x, weight), rtol=1e-3, atol=1e-3)

    _require_padding()
    for length in range(33, 43):
        compare(length)
    _tpu.reset_metrics()
    compare(50)
    assert _tpu.metrics()["compilations"] == 0, "a new length in a known bucket was compiled"
    _C.set_buckets(POISONED)
    compare(13)
    _require_no_retreat()


def _draws(buckets: int) -> dict[str, Tensor]:
    _C.set_buckets(buckets)
    torch.manual_seed(3)
    draws = {
        "dropout": F.dropout(torch.ones(3, 7, 5, device="tpu")),
        "rand": torch.rand(130, 257, device="tpu"),
        "rand in bfloat16": torch.rand(5, 3, dtype=torch.bfloat16, device="tpu"),
        "randint": torch.randint(1 << 40, (1025,), device="tpu"),
        "randperm": torch.randperm(9, device="tpu"),
    }
    return {name: draw.cpu() for name, draw in draws.items()}


def random_draws() -> None:
    _require_padding()
    assert_close(_draws(POISONED), _draws(OFF), rtol=0, atol=0)

    # Checkpointing draws the mask twice. Here only the second draw is padded.
    _C.set_buckets(OFF)
    x = torch.ones(37, 19).to("tpu").requires_grad_()
    y = checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=False)
    forward = y.detach().cpu()
    _C.set_buckets(POISONED)
    (gradient,) = torch.autograd.grad(y.sum(), x)
    assert torch.equal(gradient.cpu(), 2 * forward), "checkpointing recomputed another dropout mask"
    _require_no_retreat()
