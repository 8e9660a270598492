"""Reads text files, and cuts a text into passages to train on."""

import json
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from typing import TextIO

import torch
from torch import Tensor


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens a file in any Unicode encoding. Others are refused, since they can only be guessed."""
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        with path.open(encoding=encoding) as file:
            yield file
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    except UnicodeError as error:
        sys.exit(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8 ({error})")


def composed(text: str) -> str:
    """Joins each letter with its accents, which macOS often stores as separate characters."""
    return unicodedata.normalize("NFC", text)


def read_text(path: Path | None) -> str:
    """Returns the file's text, or without a file the language reference that comes with Python."""
    if path is None:
        return "\n".join(topics.values())
    with open_text(path) as file:
        return composed(file.read())


def passages_of(tokens: list[int], length: int) -> Tensor:
    """Returns every run of `length` tokens, each with the next token as its last label."""
    if len(tokens) <= length:
        sys.exit(f"the text has {len(tokens)} tokens, but a passage needs {length + 1}")
    return torch.tensor(tokens).unfold(0, length + 1, 1)
