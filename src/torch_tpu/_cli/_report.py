"""Prints `doctor`'s report, and copies it to a file. All of its text passes `_secrets.hide`."""

from typing import TextIO

from torch_tpu import _text
from torch_tpu._cli import _secrets

INDENT = 16
# The first lines of a log tend to have the cause, and its last lines the stack.
LINES_AT_EACH_END = 30


class Report:
    def __init__(self, file: TextIO | None = None) -> None:
        self._file = file

    def add(self, topic: str = "", text: str = "") -> None:
        lines = _secrets.hide(text).splitlines() or [""]
        if (excess := len(lines) - 2 * LINES_AT_EACH_END) > 1:
            lines[LINES_AT_EACH_END:-LINES_AT_EACH_END] = [f"... {excess} more lines ..."]
        for number, line in enumerate(lines):
            row = f"{'' if number else topic:<{INDENT}}{_text.printable(line)}".rstrip()
            print(row, flush=True)
            if self._file:
                print(row, file=self._file, flush=True)
