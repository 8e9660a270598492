"""One line of status that rewrites itself, for a terminal or a notebook. Logs get nothing."""

import os
import sys

_NOTEBOOKS = ("ipykernel", "marimo", "google.colab")
_shown = ""


def _is_watched() -> bool:
    # The ranks of one host share a terminal, so only the first of them writes.
    if os.environ.get("LOCAL_RANK", "0") != "0":
        return False
    return type(sys.stderr).__module__.startswith(_NOTEBOOKS) or sys.stderr.isatty()


def show(line: str) -> None:
    """Replaces the line. An empty one leaves the cursor where it was before the first."""
    global _shown
    if line != _shown and _is_watched():
        print(f"\r{line:{len(_shown)}}", end="" if line else "\r", file=sys.stderr, flush=True)
        _shown = line
