"""Text files, as editors save them."""

import codecs
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import TextIO

import torch
from torch import Tensor


def open_text(path: Path) -> TextIO:
    try:
        with path.open("rb") as file:
            is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        return path.open(encoding="utf-16" if is_wide else "utf-8-sig")
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")


def read_text(path: Path | None) -> str:
    """Without a file, it is the language reference that comes with Python."""
    if path is None:
        return "\n".join(topics.values())
    try:
        with open_text(path) as file:
            return file.read()
    except UnicodeError as error:
        sys.exit(f"{path} is not UTF-8 or UTF-16 text: {error}")


def passages_of(tokens: list[int], length: int) -> Tensor:
    """Every run of `length` tokens, and the one that follows it."""
    if len(tokens) <= length:
        sys.exit(f"the text has {len(tokens)} tokens, but a passage needs {length + 1}")
    return torch.tensor(tokens).unfold(0, length + 1, 1)
