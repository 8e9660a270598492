"""Compares one op of each family with the CPU, in each dtype."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.testing import assert_close

Ops = dict[str, Callable[[Tensor, Tensor], Tensor]]

FOR_ALL: Ops = {
    "add": torch.add,
    "mul": torch.mul,
    "eq": torch.eq,
    "where": lambda x, y: torch.where(x == y, x, x * y),
    "sum": lambda x, y: x.sum(0),
    "cumsum": lambda x, y: x.cumsum(1),
    "cat": lambda x, y: torch.cat([x.t(), y.flip(0).t()]),
    "index": lambda x, y: x[torch.tensor([3, 0, 3], device=x.device)],
    "index_copy": lambda x, y: x.index_copy(0, torch.tensor([5, 1], device=x.device), y[:2]),
}
FOR_REALS: Ops = {
    "maximum": torch.maximum,
    "amax": lambda x, y: x.amax(1),
    "sort": lambda x, y: x.sort(stable=True).indices,
    "to": lambda x, y: x.float(),
}
FOR_NUMBERS: Ops = {"sub": torch.sub, "matmul": lambda x, y: x @ y.t()}
FOR_INTEGERS: Ops = {
    "floor_divide": lambda x, y: x // (y.abs() + 1),
    "remainder": lambda x, y: x % 3,
    "bitwise_xor": torch.bitwise_xor,
    "bitwise_left_shift": lambda x, y: x << 2,
}
FOR_FLOATS: Ops = {
    "div": lambda x, y: x / (y.abs() + 1),
    "exp": lambda x, y: x.exp(),
    "log": lambda x, y: (x.abs() + 1).log(),
    "rsqrt": lambda x, y: (x.abs() + 1).rsqrt(),
    "sin": lambda x, y: x.sin(),
    "tanh": lambda x, y: x.tanh(),
    "gelu": lambda x, y: F.gelu(x),
    "topk": lambda x, y: x.topk(3).values,
    "softmax": lambda x, y: x.softmax(1),
    "layer_norm": lambda x, y: F.layer_norm(x, x.shape[1:]),
    "conv2d": lambda x, y: F.conv2d(x[None, None], y[None, None, :3, :3]),
    "max_pool2d": lambda x, y: F.max_pool2d(x[None], 2),
    "attention": lambda x, y: F.scaled_dot_product_attention(x[None], y[None], y[None]),
}
FOR_COMPLEX: Ops = {"abs": lambda x, y: x.abs(), "fft": lambda x, y: torch.fft.fft(x)}

# These bounds catch wrong results. They leave room for a TPU's approximate exp, log and tanh.
TOLERANCES = {
    torch.bfloat16: 5e-2,
    torch.float16: 1e-2,
    torch.float32: 2e-4,
    torch.float64: 1e-6,
    torch.complex64: 2e-4,
}


def _ops_for(dtype: torch.dtype) -> Ops:
    if dtype is torch.bool:
        return FOR_ALL | FOR_REALS
    if dtype.is_complex:
        return FOR_ALL | FOR_NUMBERS | FOR_COMPLEX
    own = FOR_FLOATS if dtype.is_floating_point else FOR_INTEGERS
    return FOR_ALL | FOR_REALS | FOR_NUMBERS | own


def _sample(dtype: torch.dtype) -> Tensor:
    if dtype in TOLERANCES:
        return torch.randn(9, 17, dtype=dtype)
    return torch.randint(-5 if dtype.is_signed else 0, 6, (9, 17)).to(dtype)


def _failures_in(dtype: torch.dtype) -> dict[str, Exception]:
    inputs, ops = (_sample(dtype), _sample(dtype)), _ops_for(dtype)
    on_device = [x.to("tpu") for x in inputs]
    results, failures = {}, {}
    # Every op is recorded before the first read, so that a dtype takes one compilation.
    for name, op in ops.items():
        try:
            results[name] = op(*on_device)
        except Exception as error:
            failures[name] = error
    tolerance = TOLERANCES.get(dtype, 0)
    for name, result in results.items():
        try:
            assert_close(result.cpu(), ops[name](*inputs), rtol=tolerance, atol=tolerance)
        except Exception as error:
            failures[name] = error
    return failures


def _compare(*dtypes: torch.dtype) -> str:
    failures = [
        f"{name} in {dtype}: {' '.join(str(error).split())}"
        for dtype in dtypes
        for name, error in _failures_in(dtype).items()
    ]
    assert not failures, "\n".join(failures)
    return f"{sum(len(_ops_for(dtype)) for dtype in dtypes)} comparisons"


def floats() -> str:
    remark = _compare(torch.float32, torch.bfloat16, torch.float16)
    multiples = 41 * torch.arange(1000.0)
    quotients = (multiples.to("tpu") / 41).floor().cpu()
    assert torch.equal(quotients, torch.arange(1000.0)), "division by a scalar is not exact"
    return remark


def integers() -> str:
    return _compare(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32)


def complex64() -> str:
    return _compare(torch.complex64)


def int64() -> str:
    def compute(x: Tensor) -> list[Tensor]:
        return [x + 1, x * 3, x // 7, x % 1000003, x >> 33, x.sum(), x.argsort()]

    x = torch.tensor([2**61 + 12345, -(2**53) - 1, 2**32, 2**31, -1])
    assert_close(compute(x.to("tpu")), compute(x), check_device=False)
    return _compare(torch.int64)


def float64() -> str:
    # A TPU holds a float64 as two float32 values, which have about 48 bits between them.
    x = torch.rand(100, dtype=torch.float64) + 1
    on_device = x.to("tpu")
    assert_close((on_device * on_device + on_device).cpu(), x * x + x, rtol=2**-40, atol=0)

    fields = torch.tensor([0, 2**62 + 12345])
    raw = fields.view(torch.uint8).to("tpu")
    assert (raw[:8].view(torch.float64) + 1).item() == 1, "a float64 view of bytes is wrong"
    neighbor = (raw[8:].view(torch.int64) + 0).item()
    assert neighbor == fields[1].item(), "a float64 view changed the bytes beside it"
    return _compare(torch.float64)
