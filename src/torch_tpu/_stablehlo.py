"""Makes a StableHLO module callable with tensors, for `stablehlo_op` and `jax_op`."""

import hashlib
import re
from collections.abc import Mapping, Sequence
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


def _pair_up(
    arguments: Sequence[Type], results: Sequence[Type], donated: Sequence[int]
) -> dict[int, int]:
    """Maps each donated argument to the first free result of its type, if there is one."""
    heirs: dict[int, int] = {}
    for argument in donated:
        for result, result_type in enumerate(results):
            if result_type == arguments[argument] and result not in heirs.values():
                heirs[argument] = result
                break
    return heirs


def _check_aliases(
    arguments: Sequence[Type], results: Sequence[Type], aliases: Mapping[int, int]
) -> None:
    for argument, result in aliases.items():
        if argument not in range(len(arguments)) or result not in range(len(results)):
            raise ValueError(
                f"input_output_aliases pairs argument {argument} with result {result}, "
                f"but there are {len(arguments)} arguments and {len(results)} results"
            )
        if arguments[argument] != results[result]:
            raise TypeError(
                f"result {result} is {results[result]}, "
                f"so it cannot update argument {argument}, which is {arguments[argument]}"
            )
    if len(set(aliases.values())) < len(aliases):
        raise ValueError("input_output_aliases gives one result to several arguments")


class Module:
    """A parsed module. A call records its `main` as one op, which XLA fuses with its neighbours.

    A result may take the buffer of an argument in `donated`, once nothing else needs that buffer.
    `aliases` does the same for given pairs of an argument and a result.
    """

    def __init__(
        self, text: str, donated: Sequence[int] = (), aliases: Mapping[int, int] | None = None
    ) -> None:
        try:
            functions = _mlir.unwrapped(text)
            arguments, results = _mlir.signature(functions)
        except ValueError:
            _C.validate(text)  # Prefer the compiler's error, which has a line number.
            raise
        self.arguments, self.results = [*map(_parse_type, arguments)], [*map(_parse_type, results)]
        prefix = f"user_{hashlib.sha256(text.encode()).hexdigest()[:32]}_"
        library, result_types = _mlir.as_library(functions, prefix), self.results
        pairs = aliases or _pair_up(self.arguments, self.results, sorted(donated))
        self._heirs = heirs = dict(sorted(pairs.items()))
        _check_aliases(self.arguments, self.results, heirs)

        def body(inputs: list[Tensor], updated: list[Tensor], _: object) -> list[Tensor]:
            _C.validate(text)
            operands = list(inputs)
            for argument, tensor in zip(heirs, updated, strict=True):
                operands.insert(argument, tensor)
            device = operands[0].device
            results = [
                torch.empty(shape, dtype=dtype, device=device) for shape, dtype in result_types
            ]
            _C.call_stablehlo(operands, results, f"{prefix}main", library)
            # The new values of the updated tensors come after the other results.
            others = [result for i, result in enumerate(results) if i not in heirs.values()]
            return [*others, *(results[i] for i in heirs.values())]

        self._function = _C.Function(body, False)

    def check(self, tensors: Sequence[Tensor]) -> None:
        for position, (tensor, expected) in enumerate(zip(tensors, self.arguments, strict=True)):
            if (tuple(tensor.shape), tensor.dtype) != expected:
                given = Type(tuple(tensor.shape), tensor.dtype)
                raise TypeError(f"argument {position} must be {expected}, but is {given}")
            if tensor.device.type != "tpu":
                raise TypeError(f"argument {position} must be on tpu, but is on {tensor.device}")

    def update(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Writes each paired result into its argument, and returns the other results."""
        self.check(tensors)
        inputs = [tensor for i, tensor in enumerate(tensors) if i not in self._heirs]
        results = self._function(inputs, [tensors[i] for i in self._heirs], [])
        if isinstance(results, str):
            raise RuntimeError(f"the StableHLO module does not compile: {results}")
        return list(results)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Returns all results, and leaves the arguments as they are."""
        self.check(tensors)
        # The device donates only in an update in place. A clone shares its source's buffer, so
        # updating the clone reuses that buffer if the source is gone, and leaves it intact if not.
        operands = [
            tensor.clone(memory_format=torch.contiguous_format) if i in self._heirs else tensor
            for i, tensor in enumerate(tensors)
        ]
        others = iter(self.update(operands))
        updated = {result: operands[argument] for argument, result in self._heirs.items()}
        return [updated[i] if i in updated else next(others) for i in range(len(self.results))]


def unpacked(results: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...] | None:
    """Returns an op's results as PyTorch's own ops do."""
    return results[0] if len(results) == 1 else tuple(results) or None
