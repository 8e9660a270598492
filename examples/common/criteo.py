"""Click logs in Criteo's format: a label, 13 counts and 26 categories in each row."""

import csv
import itertools
import math
import sys
import zlib
from array import array
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from common.text import open_text

COUNTS, CATEGORIES = 13, 26
COLUMNS = 1 + COUNTS + CATEGORIES
LINES_TO_SNIFF = 20


def _label_in(cell: str) -> float | None:
    try:
        return float(cell) if float(cell) in (0, 1) else None
    except ValueError:
        return None


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """With their line numbers. Empty rows are left out, and so are titles and headers."""
    with open_text(path) as file:
        start = list(itertools.islice(file, LINES_TO_SNIFF))
        delimiter = max("\t;,|", key="".join(start).count)
        reader = csv.reader(
            itertools.chain(start, file), delimiter=delimiter, skipinitialspace=True
        )
        has_begun = False
        for row in reader:
            cells = [cell.strip() for cell in row]
            filled = list(filter(None, cells))
            # A header has names, where a row of data has mostly numbers, even if its label is bad.
            has_begun |= sum(cell.lstrip("-")[:1].isdigit() for cell in filled[:COUNTS]) > 1
            has_begun |= len(cells) == COLUMNS and _label_in(cells[0]) is not None
            if has_begun and filled:
                yield reader.line_num, cells


def _parse(cells: list[str]) -> tuple[list[float], list[int]]:
    if len(cells) < COLUMNS or any(cells[COLUMNS:]):
        raise ValueError(f"it has {len(cells)} columns instead of {COLUMNS}")
    if (label := _label_in(cells[0])) is None:
        raise ValueError(f"its label is {cells[0]!r} instead of 0 or 1")
    counts = [float(cell or 0) for cell in cells[1 : 1 + COUNTS]]
    if not all(count.is_integer() for count in counts):
        raise ValueError("a count is not a whole number")
    codes = [zlib.crc32(cell.lower().encode()) for cell in cells[1 + COUNTS : COLUMNS]]
    return [label, *(math.log1p(max(count, 0)) for count in counts)], codes


def read_clicks(path: Path, limit: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The labels, the logarithms of the counts, and a hash of each category."""
    numbers, codes, line = array("f"), array("q"), 0
    try:
        for line, cells in itertools.islice(_rows(path), limit):  # noqa: B007
            row_numbers, row_codes = _parse(cells)
            numbers.extend(row_numbers)
            codes.extend(row_codes)
    except (UnicodeError, csv.Error) as error:
        sys.exit(f"{path} is not a table in UTF-8 or UTF-16 text: {error}")
    except ValueError as error:
        sys.exit(f"cannot read line {line} of {path}: {error}")
    if not numbers:
        sys.exit(f"{path} has no row of a label, {COUNTS} counts and {CATEGORIES} categories")
    table = torch.frombuffer(numbers, dtype=torch.float32).view(-1, 1 + COUNTS)
    return (
        table[:, 0],
        table[:, 1:],
        torch.frombuffer(codes, dtype=torch.int64).view(-1, CATEGORIES),
    )


def write_synthetic(path: Path, rows: int) -> Path:
    """Made-up clicks, which depend on one count and on three of the categories."""
    generator = torch.Generator().manual_seed(0)
    counts = torch.randint(100, (rows, COUNTS), generator=generator)
    categories = torch.randint(200, (rows, CATEGORIES), generator=generator)
    effects = torch.randn(200, generator=generator)
    logits = effects[categories[:, [0, 1, -1]]].sum(1) + (counts[:, 0] - 50) / 50 - 1
    labels = torch.bernoulli(logits.sigmoid(), generator=generator).long()
    with path.open("w") as file:
        for label, numbers, codes in zip(
            labels.tolist(), counts.tolist(), categories.tolist(), strict=True
        ):
            print(label, *numbers, *(f"{code:08x}" for code in codes), sep="\t", file=file)
    return path
