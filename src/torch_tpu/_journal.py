"""What the host has spent time on, by source line."""

from dataclasses import dataclass

from torch_tpu import _C, _text


@dataclass(frozen=True)
class Entry:
    file: str
    line: int
    # "file:line" of the library that the user's line called into, or "".
    inside: str
    kind: str
    detail: str
    advice: str
    count: int
    seconds: float

    @property
    def place(self) -> str:
        """The line and its library, as a report shows them."""
        if not self.file:
            return "(a thread that runs no Python)"
        library = self.inside.rpartition("-packages/")[2]
        return _text.printable(f"{self.file}:{self.line}" + (f", in {library}" if library else ""))


def entries_of(journal: _C.Journal) -> list[Entry]:
    """The slowest come first."""
    entries = [
        Entry(file, line, inside, name.removeprefix("tpu::"), detail, advice, count, seconds)
        for file, line, inside, name, detail, advice, count, seconds in journal.entries()
    ]
    return sorted(entries, key=lambda entry: -entry.seconds)
