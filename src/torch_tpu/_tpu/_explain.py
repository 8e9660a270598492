"""Why a job is slow."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch_tpu import _C, _text
from torch_tpu._journal import Entry, entries_of

# Beyond these, a line's causes are summed up in one row.
ROWS_PER_KIND = 3


class Explanation:
    """The compilations, cuts, host reads and fallbacks of a block, once it has ended."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []

    def to_dict(self) -> dict[str, Any]:
        return {"entries": list(map(dataclasses.asdict, self.entries))}

    def __str__(self) -> str:
        places: dict[str, list[Entry]] = defaultdict(list)
        for entry in self.entries:
            places[entry.place].append(entry)
        lines = [_summary(self.entries) or "Nothing was compiled, cut, read or run on the CPU."]
        advised: set[str] = set()
        for place, entries in sorted(places.items(), key=lambda item: -_seconds(item[1])):
            lines += ["", f"{_text.duration(_seconds(entries))}  {place}", *_rows(entries, advised)]
        return "\n".join(lines)


def _seconds(entries: list[Entry]) -> float:
    return sum(entry.seconds for entry in entries)


def _by_kind(entries: list[Entry]) -> dict[str, list[Entry]]:
    kinds = defaultdict(list)
    for entry in entries:
        kinds[entry.kind].append(entry)
    return kinds


def _tally(kind: str, entries: list[Entry]) -> str:
    return f"{kind} x{sum(entry.count for entry in entries)}, {_text.duration(_seconds(entries))}"


def _summary(entries: list[Entry]) -> str:
    return "; ".join(_tally(kind, alike) for kind, alike in _by_kind(entries).items())


def _rows(entries: list[Entry], advised: set[str]) -> Iterator[str]:
    """Gives each piece of advice once, at the slowest line that it is for."""
    for kind, alike in _by_kind(entries).items():
        for entry in alike[:ROWS_PER_KIND]:
            yield f"    {_tally(kind, [entry])}: {_text.printable(entry.detail)}"
        if others := alike[ROWS_PER_KIND:]:
            causes = "1 other cause" if len(others) == 1 else f"{len(others)} other causes"
            yield f"    {_tally(kind, others)}: {causes}"
        for advice, _ in Counter(entry.advice for entry in alike).most_common():
            if advice and advice not in advised:
                advised.add(advice)
                yield f"        Try: {advice}"


@contextmanager
def explain() -> Iterator[Explanation]:
    """Lists what the block compiles, cuts, reads and runs on the CPU, by source line."""
    report, journal = Explanation(), _C.Journal()
    try:
        yield report
    finally:
        report.entries = entries_of(journal)
        del journal  # It records for as long as it exists, and a traceback could keep it.
