"""Asks the compiler how much memory and work arrays and programs take."""

import functools
import math
import re
from collections import Counter
from typing import NamedTuple

from torch_tpu import _C
from torch_tpu._plan._collectives import Exchange, exchanges_in
from torch_tpu._plan._compiler import Compiler, CompilerDied
from torch_tpu._plan._recorder import Census, Launch, Type

# XLA's lowest optimization level. It compiles several times as fast as the default, and in our
# comparisons gave the same memory and FLOPs.
QUICK = 9
# libtpu's error for a program that does not fit. The size includes arguments and results.
TOO_LARGE = re.compile(r"\(([\d.]+)([KMGT])\) exceeds available HBM")
PARTITIONED = "module attributes {mhlo.num_partitions"


class Cost(NamedTuple):
    scratch_bytes: int = 0
    flops: float = 0
    bytes_accessed: float = 0


def exact_bytes(kind: Type) -> int:
    shape, dtype = kind
    return math.prod(shape) * dtype.itemsize


class Costs:
    """Every figure is for one chip of the mesh's `chips`."""

    def __init__(self, compiler: Compiler, chips: int) -> None:
        self._compiler = compiler
        self._chips = chips
        self._exchanges: dict[str, Counter[Exchange]] = {}
        self._compile = functools.cache(self._compile_anew)

    def of_array(self, kind: Type) -> int:
        """Returns an array's bytes in HBM, including the padding to whole tiles."""
        found = self._compile(f"func.func @main(%array: {_C.type_name(*kind)}) {{ return }}")
        if isinstance(found, int):
            return max(found, exact_bytes(kind))
        return int(found["argument bytes"])

    def of_census(self, census: Census) -> int:
        return sum(count * self.of_array(kind) for kind, count in census.items())

    def of_launch(self, launch: Launch) -> Cost:
        if launch.stablehlo is None:
            return Cost()
        found = self._compile(launch.stablehlo)
        if isinstance(found, int):
            return self._roughly(launch, max(found - self.of_census(launch.own_arrays), 0))
        scratch_bytes = int(found["temporary bytes"] + found["code bytes"])
        # The CUDA plugin estimates only memory.
        if "flops" not in found and "bytes accessed" not in found:
            return self._roughly(launch, scratch_bytes)
        # The compiler gives a negative figure for what it cannot estimate.
        return Cost(
            scratch_bytes,
            max(found.get("flops", 0), 0) + launch.repeated_flops / self._chips,
            max(found.get("bytes accessed", 0), 0),
        )

    def exchanges_of(self, launches: list[Launch]) -> Counter[Exchange] | None:
        """Returns what the launches send between chips, or None if the compiler does not tell."""
        total: Counter[Exchange] = Counter()
        for stablehlo in (launch.stablehlo for launch in launches if launch.stablehlo):
            self._compile(stablehlo)
            if stablehlo not in self._exchanges:
                return None
            total += self._exchanges[stablehlo]
        return total

    def _roughly(self, launch: Launch, scratch_bytes: int) -> Cost:
        """Counts the FLOPs of products and convolutions, and the bytes of arguments and results."""
        flops = (launch.product_flops + launch.repeated_flops) / self._chips
        return Cost(scratch_bytes, flops, self.of_census(launch.own_arrays))

    def _compile_anew(self, stablehlo: str) -> dict[str, float] | int:
        """Returns the compiler's estimates, or only the bytes of a program that does not fit."""
        is_partitioned = stablehlo.startswith(PARTITIONED)
        device_ids = range(self._chips if is_partitioned else 0)
        try:
            estimates = self._compiler.compile(stablehlo, device_ids, QUICK)
        except CompilerDied:
            raise
        except RuntimeError as error:
            if not (size := TOO_LARGE.search(str(error))):
                raise RuntimeError(f"a program does not compile for this chip: {error}") from None
            return math.ceil(float(size[1]) * (1 << 10 * "_KMGT".index(size[2])))
        if is_partitioned and (hlo := self._compiler.optimized_hlo()):
            self._exchanges[stablehlo] = exchanges_in(hlo, self._chips)
        return estimates
