"""Reads the extension's journal, which totals compilations, cuts, reads and fallbacks by line."""

from dataclasses import dataclass

from torch_tpu import _C, _text


@dataclass(frozen=True)
class Entry:
    """All events of one kind and cause at one line of the user's code."""

    file: str
    line: int
    # If the user's line called a library, the "file:line" within that library. Otherwise "".
    inside: str
    kind: str
    detail: str
    advice: str
    count: int
    seconds: float

    @property
    def place(self) -> str:
        """The user's line, and the library's if there is one, as a report prints them."""
        if not self.file:
            return "(a thread that runs no Python)"
        library = self.inside.rpartition("-packages/")[2]
        return _text.printable(f"{self.file}:{self.line}" + (f", in {library}" if library else ""))


def entries_of(journal: _C.Journal) -> list[Entry]:
    """Returns the journal's entries, slowest first."""
    entries = [
        Entry(file, line, inside, name.removeprefix("tpu::"), detail, advice, count, seconds)
        for file, line, inside, name, detail, advice, count, seconds in journal.entries()
    ]
    return sorted(entries, key=lambda entry: -entry.seconds)
