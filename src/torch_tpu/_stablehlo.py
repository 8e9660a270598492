"""StableHLO modules as functions of tensors."""

import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tpu import _C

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
STRING_OR_COMMENT = r'"(?:\\.|[^"\\])*"|//[^\n]*'


class Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __str__(self) -> str:
        name = next((name for name, dtype in DTYPES.items() if dtype == self.dtype), self.dtype)
        return f"tensor<{'x'.join(map(str, [*self.shape, name]))}>"


def _types_in(text: str) -> list[Type]:
    types = []
    for spelling in re.findall(r"tensor<((?:[^<>]|<[^<>]*>)*)>", text):
        match = re.fullmatch(r"((?:\d+x)*)(.*)", spelling)
        if not match or match[2] not in DTYPES:
            raise ValueError(f"tensor<{spelling}> needs a static shape and a dtype of PyTorch's")
        types.append(Type(tuple(map(int, match[1].split("x")[:-1])), DTYPES[match[2]]))
    return types


def _signature(text: str) -> tuple[list[Type], list[Type]]:
    code = re.sub(STRING_OR_COMMENT, "", text)
    # Attributes, unlike bodies, begin with a name that is alone or is given a value.
    attributes = re.compile(r"\{(?:\s*[\w.]*\s*[=,][^{}]*|\s*[\w.]*\s*)\}")
    while attributes.search(code):
        code = attributes.sub("", code)
    header = re.search(r"func\.func\s+(?:public\s+)?@main\s*(\([^{]*)", code)
    if not header:
        _C.validate(text)
        raise ValueError("the StableHLO module has no `func.func @main`")
    arguments, _, results = header[1].partition("->")
    return _types_in(arguments), _types_in(results)


def _as_library(text: str, prefix: str) -> str:
    """The module's functions, made private and renamed so that they clash with no others."""
    text = re.sub(STRING_OR_COMMENT, lambda m: m[0] if m[0][0] == '"' else "", text)
    wrapper = re.search(
        r"^\s*module\b[^{]*?(attributes\s*\{(?:[^{}]|\{[^{}]*\})*\}\s*)?\{", text, re.M
    )
    if wrapper:
        inside, _, after = text[wrapper.end() :].rpartition("}")
        text = text[: wrapper.start()] + "\n" + inside + after.partition("\n")[2]
    text = re.sub(r"func\.func\s+(?:public\s+|private\s+)?@", "func.func private @", text)
    names = {*re.findall(r"func\.func private (@[\w.$-]+)", text)}
    names.update(re.findall(r"^\s*(#\w+)\s*=", text, re.M))

    def rename(match: re.Match[str]) -> str:
        return match[0][0] + prefix + match[0][1:] if match[0] in names else match[0]

    return re.sub(rf"{STRING_OR_COMMENT}|[@#][\w.$-]+", rename, text) + "\n"


class Module:
    """Calling it records its `main` as one op, which fuses with its neighbours."""

    def __init__(self, text: str) -> None:
        self.arguments, self.results = _signature(text)
        prefix = f"user_{hashlib.sha256(text.encode()).hexdigest()[:32]}_"
        library, result_types = _as_library(text, prefix), self.results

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
