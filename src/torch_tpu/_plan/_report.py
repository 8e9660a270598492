"""A plan's figures, and how they print."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from torch_tpu._text import columns, duration, size


@dataclass(frozen=True)
class Tensors:
    """Those of one shape and dtype. The sizes are of all together."""

    shape: tuple[int, ...]
    dtype: str
    count: int
    bytes: int
    padding_bytes: int


@dataclass(frozen=True)
class MadeUpRead:
    place: str
    tensor: str
    count: int


@dataclass(frozen=True)
class Plan:
    """Memory is that of one device at its peak. FLOPs and time are those of one step."""

    chip: str
    world_size: int
    steps: int
    hbm_bytes: int
    weight_bytes: int
    other_tensor_bytes: int
    temporary_bytes: int
    flops: float
    min_seconds: float
    # "compute" or "memory".
    bound: str
    largest: list[Tensors]
    most_padded: list[Tensors]
    fallbacks: dict[str, int]
    made_up_reads: list[MadeUpRead]
    spared_files: list[str]

    @property
    def peak_bytes(self) -> int:
        return self.weight_bytes + self.other_tensor_bytes + self.temporary_bytes

    @property
    def excess_bytes(self) -> int:
        return max(self.peak_bytes - self.hbm_bytes, 0)

    @property
    def fits(self) -> bool:
        return self.excess_bytes == 0

    def to_dict(self) -> dict[str, Any]:
        derived = {name: getattr(self, name) for name in ("fits", "peak_bytes", "excess_bytes")}
        return derived | dataclasses.asdict(self)

    def __getattr__(self, name: str) -> Any:
        if name in self.__dataclass_fields__:
            raise RuntimeError("a plan has no figures until its block has ended without an error")
        raise AttributeError(f"a plan has no attribute {name!r}")

    def __str__(self) -> str:
        where = (
            f"each of {self.world_size} {self.chip} devices"
            if self.world_size > 1
            else f"one {self.chip} device"
        )
        spare = size(abs(self.hbm_bytes - self.peak_bytes))
        verdict = (
            f"Fits on {where}, with {spare} to spare"
            if self.fits
            else f"Does not fit on {where}, by {spare}"
        )
        memory = [
            ["Weights", size(self.weight_bytes)],
            ["Other live tensors", size(self.other_tensor_bytes)],
            ["Temporaries and code", size(self.temporary_bytes)],
        ]
        sections = {
            f"Peak memory: {size(self.peak_bytes)} of {size(self.hbm_bytes)}": columns(memory),
            "Largest tensors at the peak": _rows(self.largest, "bytes"),
            "Most padding": _rows(self.most_padded, "padding_bytes"),
            "Ops that would run on the CPU": [f"  {op} x{n}" for op, n in self.fallbacks.items()],
            "Reads that got a made-up value": [
                f"  {read.place}: {read.tensor} x{read.count}" for read in self.made_up_reads
            ],
        }
        if self.spared_files:
            sections["Changes to files that were dropped"] = [f"  {p}" for p in self.spared_files]
        lines = [
            f"{verdict}.",
            f"A step: {self.flops:.3g} FLOPs, and at least {duration(self.min_seconds)} "
            f"(a lower bound, set by {self.bound}).",
        ]
        for title, rows in sections.items():
            lines += ["", title, *(rows or ["  None"])]
        return "\n".join(lines)


def _rows(kinds: list[Tensors], figure: str) -> list[str]:
    return columns(
        [[f"{k.dtype}{list(k.shape)}", f"x{k.count}", size(getattr(k, figure))] for k in kinds]
    )
