"""Makes a StableHLO module callable with tensors, for `stablehlo_op` and `jax_op`."""

import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tpu import _C, _mlir

DTYPES = {
    "i1": torch.bool,
    **{f"i{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "bf16": torch.bfloat16,
    "f8E4M3FN": torch.float8_e4m3fn,
    "f8E5M2": torch.float8_e5m2,
    "complex<f32>": torch.complex64,
    "complex<f64>": torch.complex128,
}


class Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __str__(self) -> str:
        name = next((name for name, dtype in DTYPES.items() if dtype == self.dtype), self.dtype)
        return f"tensor<{'x'.join(map(str, [*self.shape, name]))}>"


def _parse_type(spelling: str) -> Type:
    match = re.fullmatch(r"tensor<((?:\d+x)*)(.*)>", spelling)
    if not match or match[2] not in DTYPES:
        raise ValueError(f"{spelling} needs a static shape and a dtype of PyTorch's")
    return Type(tuple(map(int, match[1].split("x")[:-1])), DTYPES[match[2]])


class Module:
    """A parsed module. A call records its `main` as one op, which XLA fuses with its neighbours."""

    def __init__(self, text: str) -> None:
        try:
            functions = _mlir.unwrapped(text)
            arguments, results = _mlir.signature(functions)
        except ValueError:
            _C.validate(text)  # Prefer the compiler's error, which has a line number.
            raise
        self.arguments, self.results = [*map(_parse_type, arguments)], [*map(_parse_type, results)]
        prefix = f"user_{hashlib.sha256(text.encode()).hexdigest()[:32]}_"
        library, result_types = _mlir.as_library(functions, prefix), self.results

        def body(operands: list[Tensor], *_: object) -> list[Tensor]:
            _C.validate(text)
            device = operands[0].device
            results = [
                torch.empty(shape, dtype=dtype, device=device) for shape, dtype in result_types
            ]
            _C.call_stablehlo(operands, results, f"{prefix}main", library)
            return results

        self._function = _C.Function(body)

    def check(self, tensors: Sequence[Tensor]) -> None:
        for position, (tensor, expected) in enumerate(zip(tensors, self.arguments, strict=True)):
            if (tuple(tensor.shape), tensor.dtype) != expected:
                given = Type(tuple(tensor.shape), tensor.dtype)
                raise TypeError(f"argument {position} must be {expected}, but is {given}")
            if tensor.device.type != "tpu":
                raise TypeError(f"argument {position} must be on tpu, but is on {tensor.device}")

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        self.check(tensors)
        results = self._function(list(tensors), [], [])
        if isinstance(results, str):
            raise RuntimeError(f"the StableHLO module does not compile: {results}")
        return results
