"""The result of a plan, and its printed form."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from torch_tpu._plan._chips import CHIPS, HOP_SECONDS
from torch_tpu._text import columns, duration, mesh_shape, size

# How many kinds of tensor, or of collective, a section of the report lists.
LISTED = 5


@dataclass(frozen=True)
class Tensors:
    """All tensors of one shape and dtype. ``bytes`` and ``padding_bytes`` are their totals."""

    shape: tuple[int, ...]
    dtype: str
    count: int
    bytes: int
    padding_bytes: int


@dataclass(frozen=True)
class Collectives:
    """All arrays of one shape and dtype that one kind of collective yields in a step.

    ``op`` and ``dtype`` have XLA's names. ``bytes`` is the total that one chip sends for them.
    """

    op: str
    shape: tuple[int, ...]
    dtype: str
    count: float
    bytes: float


@dataclass(frozen=True)
class RankCollectives:
    """All of a step's calls of one collective, in groups of one number of ``ranks``.

    ``bytes`` is the total that one rank sends for them, and ``seconds`` their projected time.
    """

    op: str
    ranks: int
    count: float
    bytes: float
    seconds: float


@dataclass(frozen=True)
class MadeUpRead:
    """A source line that read a tensor which the plan had not computed, and got a made-up value."""

    place: str
    tensor: str
    count: int


@dataclass(frozen=True)
class Plan:
    """The estimates from ``torch.tpu.plan``. Print the plan for a readable report.

    Memory figures are for one device at its peak. FLOPs and time are for one optimizer step, or
    for the whole block if it has no optimizer step. On a mesh, every figure is for one chip, and
    the shapes are those of its shards.
    """

    #: The kind of chip that was planned for.
    chip: str
    #: The number of simulated ranks.
    world_size: int
    #: The size of each axis of the mesh. It is empty without a mesh.
    mesh: dict[str, int]
    #: The number of optimizer steps in the block.
    steps: int
    #: The memory that one device has.
    hbm_bytes: int
    #: The memory that parameters take.
    weight_bytes: int
    #: The memory that all other tensors take, such as activations, gradients and optimizer state.
    other_tensor_bytes: int
    #: The scratch memory and the code of the program that runs at the peak.
    temporary_bytes: int
    #: The floating-point operations of a step.
    flops: float
    #: A lower bound on the time of a step, without its collectives.
    min_seconds: float
    #: ``"compute"`` or ``"memory"``, whichever accounts for more of ``min_seconds``.
    bound: str
    #: The tensors that take the most memory, grouped by shape and dtype.
    largest: list[Tensors]
    #: The tensors that lose the most memory to the chip's tiles, grouped likewise.
    most_padded: list[Tensors]
    #: A mesh's collectives, the costliest first, or None if the compiler does not tell them.
    collectives: list[Collectives] | None
    #: The collectives between the simulated ranks, the slowest first.
    rank_collectives: list[RankCollectives]
    #: The ops that would run on the CPU, each with its number of calls.
    fallbacks: dict[str, int]
    #: The source lines that read a value which the plan had to make up.
    made_up_reads: list[MadeUpRead]
    #: The files and folders that the block would have written, renamed or deleted.
    spared_files: list[str]

    @property
    def peak_bytes(self) -> int:
        """The most memory that the block uses at one time."""
        return self.weight_bytes + self.other_tensor_bytes + self.temporary_bytes

    @property
    def excess_bytes(self) -> int:
        """How far the peak exceeds the device's memory, or 0 if the block fits."""
        return max(self.peak_bytes - self.hbm_bytes, 0)

    @property
    def fits(self) -> bool:
        """Whether the peak is within the device's memory."""
        return self.excess_bytes == 0

    @property
    def sent_bytes(self) -> float | None:
        """What one chip sends to the others in a step, or None if that is unknown."""
        if self.world_size > 1:
            return sum(kind.bytes for kind in self.rank_collectives)
        return None if self.collectives is None else sum(kind.bytes for kind in self.collectives)

    @property
    def collective_seconds(self) -> float:
        """The projected time of a step's collectives between ranks."""
        return sum(kind.seconds for kind in self.rank_collectives)

    @property
    def seconds_with_overlap(self) -> float:
        """The projected time of a step whose collectives all run beside its arithmetic."""
        return max(self.min_seconds, self.collective_seconds)

    @property
    def seconds_without_overlap(self) -> float:
        """The projected time of a step whose arithmetic waits for every collective."""
        return self.min_seconds + self.collective_seconds

    def to_dict(self) -> dict[str, Any]:
        """Returns every figure in a form that ``json.dumps`` accepts."""
        derived = ["fits", "peak_bytes", "excess_bytes", "sent_bytes", "collective_seconds"]
        derived += ["seconds_with_overlap", "seconds_without_overlap"]
        return {name: getattr(self, name) for name in derived} | dataclasses.asdict(self)

    def __getattr__(self, name: str) -> Any:
        if name in self.__dataclass_fields__:
            raise RuntimeError("a plan has no figures until its block has ended without an error")
        raise AttributeError(f"a plan has no attribute {name!r}")

    def _where(self) -> str:
        devices = self.world_size * math.prod(self.mesh.values())
        if devices == 1:
            return f"one {self.chip} device"
        in_mesh = f" in the mesh {mesh_shape(self.mesh)}" if self.mesh else ""
        return f"each of {devices} {self.chip} devices{in_mesh}"

    def _advice(self) -> list[str]:
        largest = max(CHIPS[self.chip].hosts)
        if self.fits or self.world_size > 1 or math.prod(self.mesh.values()) == largest:
            return []
        return [
            f"A mesh can split the job among the {largest} devices of a host. To plan that, give "
            f"the plan command --mesh data={largest}."
        ]

    def _projection(self) -> list[str]:
        if not self.rank_collectives:
            return []
        return [
            f"With its collectives: {duration(self.seconds_with_overlap)} if they all overlap with "
            f"arithmetic, and {duration(self.seconds_without_overlap)} if none does.",
            assumptions(self.chip),
        ]

    def __str__(self) -> str:
        where = self._where()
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
        if self.collectives:
            title = f"Sent to other chips in a step: {size(self.sent_bytes or 0)}"
            sections[title] = columns(
                [
                    [f"{k.op} of {k.dtype}{list(k.shape)}", f"x{k.count:g}", size(k.bytes)]
                    for k in self.collectives[:LISTED]
                ]
            )
        if self.rank_collectives:
            title = f"Sent to other ranks in a step: {size(self.sent_bytes or 0)}"
            sections[title] = columns(
                [
                    [f"{k.op} among {k.ranks}", f"x{k.count:g}", size(k.bytes), duration(k.seconds)]
                    for k in self.rank_collectives
                ]
            )
        if self.spared_files:
            sections["Changes to files that were dropped"] = [f"  {p}" for p in self.spared_files]
        lines = [
            f"{verdict}.",
            f"A step: {self.flops:.3g} FLOPs, and at least {duration(self.min_seconds)} "
            f"(a lower bound, set by {self.bound}).",
            *self._projection(),
            *self._advice(),
        ]
        for title, rows in sections.items():
            lines += ["", title, *(rows or ["  None"])]
        return "\n".join(lines)


def assumptions(chip: str) -> str:
    links = CHIPS[chip].links
    network = f"one slice with {links.axes} axes" if links.torus_devices else "a switched network"
    return (
        f"This assumes peak rates, a host that keeps up, and rings over {network}, at "
        f"{links.bytes_per_second / 1e9:g} GB/s per link and {duration(HOP_SECONDS)} per hop."
    )


def comparison(plans: list[dict[str, Any]]) -> str:
    """Returns a table of plans of one job for several numbers of ranks. It takes their dicts."""
    headings = ["Ranks", "Peak memory", "Fits", "Sent"]
    headings += ["Arithmetic", "Collectives", "Step, full overlap", "Step, no overlap"]
    times = "min_seconds", "collective_seconds", "seconds_with_overlap", "seconds_without_overlap"
    rows = [
        [
            str(plan["world_size"]),
            size(plan["peak_bytes"]),
            "yes" if plan["fits"] else "no",
            size(plan["sent_bytes"] or 0),
            *(duration(plan[name]) for name in times),
        ]
        for plan in plans
    ]
    chip, memory = plans[0]["chip"], size(plans[0]["hbm_bytes"])
    lines = [f"A step on each {chip} device, which has {memory}:", *columns([headings, *rows])]
    lines.append(assumptions(chip))
    if any(plan["fallbacks"] or plan["made_up_reads"] for plan in plans):
        lines.append("Some ops ran on the CPU or read made-up values. Plan one size to list them.")
    return "\n".join(lines)


def _rows(kinds: list[Tensors], figure: str) -> list[str]:
    return columns(
        [[f"{k.dtype}{list(k.shape)}", f"x{k.count}", size(getattr(k, figure))] for k in kinds]
    )
