"""Projects the time of the collectives between ranks, as rings over the chips' links."""

from collections import Counter, defaultdict
from typing import NamedTuple

from torch_tpu._journal import Entry
from torch_tpu._plan._chips import HOP_SECONDS, Links
from torch_tpu._plan._report import RankCollectives

# These go round the ring twice. A broadcast runs as an all-reduce.
TWO_PASSES = ("all_reduce", "broadcast")


class Call(NamedTuple):
    op: str
    input_bytes: int
    ranks: int

    @property
    def passes(self) -> int:
        return 2 if self.op in TWO_PASSES else 1

    @property
    def sent_bytes(self) -> float:
        if self.op == "send":
            return self.input_bytes
        part = self.input_bytes if self.op == "all_gather" else self.input_bytes / self.ranks
        return self.passes * (self.ranks - 1) * part


def calls_in(entries: list[Entry]) -> Counter[Call]:
    calls: Counter[Call] = Counter()
    for entry in entries:
        if entry.kind == "collective":
            op, input_bytes, ranks = entry.detail.split()
            calls[Call(op, int(input_bytes), int(ranks))] += entry.count
    return calls


def seconds_of(call: Call, links: Links, world_size: int) -> float:
    # A smaller group lies along one axis, and leaves the others to the job's other groups.
    is_whole_job = call.ranks == world_size and call.op != "send"
    axes = min(links.axes, call.ranks.bit_length() - 1) if is_whole_job else 1
    # Only a closed ring can send both ways at once.
    is_closed = is_whole_job and links.torus_devices and world_size >= links.torus_devices
    rate = links.bytes_per_second * axes * (2 if is_closed else 1)
    hops: float = call.passes * axes * (call.ranks ** (1 / axes) - 1)
    return call.sent_bytes / rate + hops * HOP_SECONDS


def project(
    calls: Counter[Call], links: Links, world_size: int, steps: int
) -> list[RankCollectives]:
    """Returns the figures of one step, by op and size of group, with the slowest first."""
    alike: dict[tuple[str, int], list[Call]] = defaultdict(list)
    for call in calls.elements():
        if call.ranks > 1:
            alike[call.op, call.ranks].append(call)
    kinds = [
        RankCollectives(
            op=op,
            ranks=ranks,
            count=len(made) / steps,
            bytes=sum(call.sent_bytes for call in made) / steps,
            seconds=sum(seconds_of(call, links, world_size) for call in made) / steps,
        )
        for (op, ranks), made in alike.items()
    ]
    return sorted(kinds, key=lambda kind: -kind.seconds)
