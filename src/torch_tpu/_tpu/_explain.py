"""`torch.tpu.explain`, which reports the source lines that make a job slow."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch_tpu import _C, _text
from torch_tpu._journal import Entry, entries_of
from torch_tpu._tpu import _explain_mesh

# A source line shows this many causes of each kind, and one more row for all the others.
ROWS_PER_KIND = 3
# Entries of these kinds take none of the host's time. Only a plan has those of "collective".
UNTIMED = ("unfused", "collective", *_explain_mesh.KINDS)


class Explanation:
    """The report from ``torch.tpu.explain``, filled in when the block ends. Print it to read it."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []

    def to_dict(self) -> dict[str, Any]:
        """Returns the report in a form that ``json.dumps`` accepts."""
        return {"entries": list(map(dataclasses.asdict, self.entries))}

    def __str__(self) -> str:
        places: dict[str, list[Entry]] = defaultdict(list)
        timed = [entry for entry in self.entries if entry.kind not in UNTIMED]
        for entry in timed:
            places[entry.place].append(entry)
        lines = [_summary(timed) or "Nothing was compiled, cut, read or run on the CPU."]
        advised: set[str] = set()
        for place, entries in sorted(places.items(), key=lambda item: -_seconds(item[1])):
            lines += ["", f"{_text.duration(_seconds(entries))}  {place}", *_rows(entries, advised)]
        return "\n".join(
            [*lines, *_unfused_section(self.entries), *_explain_mesh.sections(self.entries)]
        )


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
    """Yields one source line's rows. `advised` holds the advice that was printed already."""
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


def _unfused_section(entries: list[Entry]) -> Iterator[str]:
    """Lists the reasons under the line of the first collective that each of them kept apart."""
    unfused = [entry for entry in entries if entry.kind == "unfused"]
    if not unfused:
        return
    places: dict[str, list[Entry]] = defaultdict(list)
    for entry in sorted(unfused, key=lambda entry: (-entry.count, entry.line, entry.detail)):
        places[entry.place].append(entry)
    yield from ["", "Collectives that ran on their own, most frequent first"]
    for place, alike in places.items():
        yield f"    From {place}"
        for entry in alike[:ROWS_PER_KIND]:
            yield f"        x{entry.count}: {_text.printable(entry.detail)}"
        if others := alike[ROWS_PER_KIND:]:
            count = sum(entry.count for entry in others)
            yield f"        x{count}: {len(others)} more, which are in `to_dict()`"
    for advice in dict.fromkeys(entry.advice for entry in unfused if entry.advice):
        yield f"    Note: {advice}"


@contextmanager
def explain() -> Iterator[Explanation]:
    """Finds the source lines that slow a block down.

    The context yields a report. For each line, the report lists the compilations, the cuts (where
    the recorded ops are run as a program), the reads of a value by the host, and the ops that fell
    back to the CPU. It gives their time, and advice where there is some. On a mesh, it also tells
    how large tensors are split, and which lines move them between chips. With several ranks, it
    tells which collectives ran on their own instead of within the step's programs, and why.

    Example::

        with torch.tpu.explain() as report:
            train_step()
        print(report)
    """
    report, journal = Explanation(), _C.Journal()
    try:
        yield report
    finally:
        report.entries = entries_of(journal)
        # A journal records for as long as it exists, and a traceback could keep this frame alive.
        del journal
