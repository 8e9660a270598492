"""Tells whether a job fits on a TPU, and how fast it could be, without running it."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from torch_tpu import _C
from torch_tpu._journal import Entry, entries_of
from torch_tpu._plan._background import finishing_background_work
from torch_tpu._plan._chips import CHIPS, topology_for
from torch_tpu._plan._collectives import Exchange
from torch_tpu._plan._compiler import Compiler
from torch_tpu._plan._costs import Costs, exact_bytes
from torch_tpu._plan._files import spare_files
from torch_tpu._plan._links import Call, calls_in, project
from torch_tpu._plan._ranks import simulate_ranks
from torch_tpu._plan._recorder import Census, Launch, Recorder
from torch_tpu._plan._report import LISTED, Collectives, MadeUpRead, Plan, Tensors


@contextmanager
def plan(chip: str, *, world_size: int = 1) -> Iterator[Plan]:
    """Estimates the memory and time that a block would take on a TPU, without running the block.

    This needs no TPU, only the ``[tpu]`` extra, whose compiler makes the estimates. ``chip`` is
    ``"v5e"``, ``"v5p"``, ``"v6e"`` or ``"tpu7x"``. With ``world_size=N``, the block acts as rank 0
    of N simulated ranks, and the report projects the time of their collectives. ``"h100"`` plans
    for that GPU with XLA's CUDA plugin instead, and its figures do not hold for a TPU.

    If the process has a mesh, the plan is for a host with as many chips, and its figures are those
    of one chip.

    The context yields a report, which is filled in when the block ends. Large tensors have made-up
    values within the block, so the block's changes to files are discarded.

    Example::

        with torch.tpu.plan("v5p") as plan:
            train_step(build_model().to("tpu"))
        print(plan.fits, plan.peak_bytes)
    """
    if chip not in CHIPS:
        raise ValueError(f"the chip must be one of {', '.join(CHIPS)}, but is {chip!r}")
    if not isinstance(world_size, int) or world_size < 1:
        raise ValueError(f"world_size must be a positive integer, but is {world_size!r}")
    mesh = dict(_C.mesh_axes())
    topology = topology_for(chip, math.prod(mesh.values()))
    if mesh and world_size > 1:
        raise ValueError(
            "a mesh is one process, so a plan cannot have a world_size too. Leave out world_size, "
            "or unset TORCH_TPU_MESH"
        )
    result = Plan.__new__(Plan)
    # DDP broadcasts every weight during set-up, which is no part of a step.
    set_up_calls: Counter[Call] = Counter()
    with closing(Compiler(topology)) as compiler:
        journal: _C.Journal | None = _C.Journal()

        def entries_so_far() -> list[Entry]:
            return entries_of(journal) if journal else []

        recorder = Recorder(after_set_up=lambda: set_up_calls.update(calls_in(entries_so_far())))
        try:
            with ExitStack() as stack:
                files = stack.enter_context(spare_files())
                stack.enter_context(recorder.recording(chip, compiler.memory_bytes))
                if world_size > 1:
                    stack.enter_context(simulate_ranks(world_size))
                stack.enter_context(finishing_background_work())
                yield result
            entries = entries_so_far()
        finally:
            journal = None
        calls = calls_in(entries) - set_up_calls
        estimate = _estimate(chip, world_size, mesh, recorder, entries, calls, compiler)
        vars(result).update(vars(estimate), spared_files=files.changed_paths())


def _estimate(
    chip: str,
    world_size: int,
    mesh: dict[str, int],
    recorder: Recorder,
    entries: list[Entry],
    calls: Counter[Call],
    compiler: Compiler,
) -> Plan:
    launches = [(launch, i) for i, device in enumerate(recorder.launches) for launch in device]
    if not any(launch.arrays for launch, _ in launches):
        raise RuntimeError('there is nothing to plan: no tensor was put on the "tpu" device')
    costs = Costs(compiler, math.prod(mesh.values()))

    def bytes_during(launch: Launch) -> int:
        return costs.of_census(launch.arrays) + costs.of_launch(launch).scratch_bytes

    peak, device = max(launches, key=lambda item: bytes_during(item[0]))
    tensor_bytes = costs.of_census(peak.arrays)
    weight_bytes = min(costs.of_census(recorder.weights[device]), tensor_bytes)
    kinds = _kinds_in(peak.arrays, costs)

    programs = [costs.of_launch(launch) for launch, _ in launches]
    compute_times = [program.flops / CHIPS[chip].flops_per_second for program in programs]
    memory_times = [program.bytes_accessed / CHIPS[chip].bytes_per_second for program in programs]
    # A program takes at least the longer of its compute time and its memory time (a roofline).
    seconds = {"compute": 0.0, "memory": 0.0}
    for compute, memory in zip(compute_times, memory_times, strict=True):
        seconds["compute" if compute > memory else "memory"] += max(compute, memory)
    steps = max(recorder.steps, 1)
    exchanges = costs.exchanges_of([launch for launch, _ in launches])

    fallbacks: Counter[str] = Counter()
    for entry in (entry for entry in entries if entry.kind == "fallback"):
        fallbacks[entry.detail.partition(": ")[0]] += entry.count
    return Plan(
        chip=chip,
        world_size=world_size,
        mesh=mesh,
        steps=recorder.steps,
        hbm_bytes=compiler.memory_bytes,
        weight_bytes=weight_bytes,
        other_tensor_bytes=tensor_bytes - weight_bytes,
        temporary_bytes=costs.of_launch(peak).scratch_bytes,
        flops=sum(program.flops for program in programs) / steps,
        min_seconds=sum(seconds.values()) / steps,
        bound=max(seconds, key=seconds.__getitem__),
        largest=sorted(kinds, key=lambda kind: -kind.bytes)[:LISTED],
        most_padded=sorted((k for k in kinds if k.padding_bytes), key=lambda k: -k.padding_bytes)[
            :LISTED
        ],
        collectives=None if exchanges is None else _collectives(exchanges, steps),
        rank_collectives=project(calls, CHIPS[chip].links, world_size, steps),
        fallbacks=dict(fallbacks),
        made_up_reads=[
            MadeUpRead(entry.place, entry.detail, entry.count)
            for entry in entries
            if entry.kind == "made-up read"
        ],
        spared_files=[],
    )


def _collectives(exchanges: Counter[Exchange], steps: int) -> list[Collectives]:
    kinds = [
        Collectives(op, shape, dtype, count / steps, sent_bytes * count / steps)
        for (op, dtype, shape, sent_bytes), count in exchanges.items()
    ]
    return sorted(kinds, key=lambda kind: -kind.bytes)


def _kinds_in(arrays: Census, costs: Costs) -> list[Tensors]:
    kinds = []
    for (shape, dtype), count in arrays.items():
        stored = costs.of_array((shape, dtype))
        padding = stored - exact_bytes((shape, dtype))
        name = str(dtype).removeprefix("torch.")
        kinds.append(Tensors(shape, name, count, count * stored, count * padding))
    return kinds
