"""Finds the collectives in a program that XLA has partitioned, and counts the bytes they send."""

import math
import re
from collections import Counter, defaultdict
from typing import NamedTuple

COMPUTATION = re.compile(r"(ENTRY )?%(\S+) .*\{$")
COLLECTIVE = re.compile(
    r" = (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(-start)?\("
)
ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
# The end of an asynchronous call may name its computation again.
CALLEES = re.compile(r"\b(?:calls|to_apply|body|\w+_computations?)=(\{.*?\}|%[\w.\-]+)")
ENDS_CALL = re.compile(r" async-(done|update)\(")
TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


class Exchange(NamedTuple):
    """One array's passage through one collective."""

    op: str
    # The array that a chip has afterwards, with XLA's name for its dtype.
    dtype: str
    shape: tuple[int, ...]
    # What one chip sends, if the chips pass the parts round a ring.
    sent_bytes: float


def exchanges_in(hlo: str, chips: int) -> Counter[Exchange]:
    """Counts the exchanges of one run of an optimized HLO module.

    A loop of unknown length counts as one iteration, and a conditional as all of its branches.
    """
    found: dict[str, Counter[Exchange]] = defaultdict(Counter)
    name = entry = ""
    # A module lists each computation before its callers.
    for line in hlo.splitlines():
        if heading := COMPUTATION.match(line):
            name = heading[2]
            entry = name if heading[1] else entry
        elif collective := COLLECTIVE.search(line):
            found[name].update(_exchanges_of(collective, line, chips))
        elif not ENDS_CALL.search(line):
            trips = int(known[1]) if (known := TRIPS.search(line)) else 1
            for callee in re.findall(r"%([\w.\-]+)", " ".join(CALLEES.findall(line))):
                found[name].update({kind: n * trips for kind, n in found[callee].items()})
    return found[entry]


def _exchanges_of(collective: re.Match[str], line: str, chips: int) -> list[Exchange]:
    types, op, is_start = collective.groups()
    arrays = ARRAY.findall(types)
    # These two return their operands too, before their results.
    if is_start and op in ("all-gather", "collective-permute"):
        half = len(arrays) // 2 if op == "all-gather" else 1
        arrays = arrays[half : 2 * half]
    share = _share_sent(op, line, chips)
    exchanges = []
    for dtype, bits, sizes in arrays:
        shape = tuple(map(int, re.findall(r"\d+", sizes)))
        result_bytes = math.prod(shape) * int(bits or 8) / 8
        exchanges.append(Exchange(op, dtype, shape, share * result_bytes))
    return exchanges


def _share_sent(op: str, line: str, chips: int) -> float:
    """Returns the bytes that the average chip sends for each byte of its result."""
    if op == "collective-permute":
        pairs = re.findall(r"(\d+),(\d+)", _attribute("source_target_pairs", line))
        return sum(source != target for source, target in pairs) / chips
    members = _group_size(_attribute("replica_groups", line)) or chips
    if op == "reduce-scatter":
        return members - 1
    return (2 if op == "all-reduce" else 1) * (members - 1) / members


def _attribute(name: str, line: str) -> str:
    return re.split(r", [a-z_]+=", line.partition(f" {name}=")[2])[0]


def _group_size(groups: str) -> int:
    """Reads any of XLA's three spellings of replica groups. Zero stands for all chips."""
    if counts := re.match(r"\[\d+,(\d+)\]<=", groups):
        return int(counts[1])
    if groups.startswith("mesh"):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", groups))
        used = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", groups.rpartition("{")[2])
        return math.prod(int(part or sizes[axis]) for axis, part in used)
    return len(re.findall(r"\d+", groups.partition("}")[0]))
