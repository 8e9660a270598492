"""Reads click logs in Criteo's format: a label, 13 counts and 26 categories in each row."""

import csv
import itertools
import re
import sys
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from common.text import open_text

COUNTS, CATEGORIES = 13, 26
COUNT_NAMES = [f"I{i + 1}" for i in range(COUNTS)]
CATEGORY_NAMES = [f"C{i + 1}" for i in range(CATEGORIES)]
NAMES = ["label", *COUNT_NAMES, *CATEGORY_NAMES]
NAME_IN_HEADER = {name.lower(): name for name in NAMES}
# A row with at most this many filled cells, and no label, is a title.
TITLE_CELLS = 6
# How R, pandas, databases and spreadsheets write an empty cell.
MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", r"\n"}
# The data must start within this many lines, after any titles and the header.
HEAD_LINES = 100
# Cells take far more memory as strings than as numbers, so a large log is read in chunks.
CHUNK_ROWS = 20_000


class Layout(NamedTuple):
    delimiter: str
    # How many lines come before the first row of data.
    skipped_lines: int
    # The name of each column from the left, or "" for a column that the model does not use.
    names: list[str]


class Notation(NamedTuple):
    """One of the two ways to write a number: 1,234.0 or 1.234,0."""

    thousands: str
    decimal: str

    def parse(self, cells: pd.Series) -> np.ndarray:
        """Returns NaN for each cell that is not a whole number in this notation."""
        separator = f"[{self.thousands} '\N{RIGHT SINGLE QUOTATION MARK}]"
        is_grouped = cells.str.fullmatch(
            rf"[-+]?[1-9]\d{{0,2}}({separator}\d{{2,3}})*{separator}\d{{3}}([{self.decimal}]\d*)?"
        )
        plain = cells.mask(is_grouped, cells.str.replace(separator, "", regex=True))
        plain = plain.mask(plain.str.contains(separator)).str.replace(self.decimal, ".")
        numbers = pd.to_numeric(plain, errors="coerce").astype(float)
        return numbers.where(numbers % 1 == 0).to_numpy()


NOTATIONS = [Notation(thousands=",", decimal="."), Notation(thousands=".", decimal=",")]


def _convert(table: pd.DataFrame, function: Callable[[pd.Series], Any]) -> np.ndarray:
    """Converts every cell. Logs repeat their values, so `function` gets only the distinct ones."""
    positions, values = pd.factorize(table.to_numpy().ravel())
    return np.asarray(function(pd.Series(values, dtype=object)))[positions].reshape(table.shape)


def _clean(cell: str) -> str:
    """Gives equal text to cells that differ only in case, outer spaces or Unicode form."""
    text = unicodedata.normalize("NFKC", cell).strip().lower().replace("\N{MINUS SIGN}", "-")
    return "" if text in MISSING else text


def _header_names(cells: list[str]) -> list[str] | None:
    """Returns each column's name, or None if the row is not a header with Criteo's names."""
    # pandas numbers the columns that have no names, and may put its index before them.
    if cells[-len(NAMES) :] == [str(i) for i in range(len(NAMES))]:
        return [""] * (len(cells) - len(NAMES)) + NAMES
    names = [NAME_IN_HEADER.get(re.sub(r"[\W_]", "", cell), "") for cell in cells]
    # One or two matches can be chance: "c1" is also a category's value.
    if len(set(names) - {""}) < COUNTS:
        return None
    if "label" not in names and names.count("") == 1:
        names[names.index("")] = "label"  # Under another name, such as "clicked".
    if missing := [name for name in NAMES if name not in names]:
        raise ValueError(f"the header has no column {', '.join(missing)}")
    if repeated := [name for name in NAMES if names.count(name) > 1]:
        raise ValueError(f"the header has more than one column {', '.join(repeated)}")
    return names


def _is_data(cells: list[str]) -> bool:
    """Tells data from a title, which has few cells, and from a header, which has no numbers."""
    filled = [cell for cell in cells if cell]
    has_number = any(re.fullmatch(r"-?\d[\d.,e+]*", cell) for cell in filled)
    return has_number and (len(filled) > TITLE_CELLS or cells[0] in ("0", "1"))


def _find_layout(file: TextIO) -> Layout:
    head = list(itertools.islice(file, HEAD_LINES))
    delimiter = max("\t;,|", key="".join(head).count)
    names = NAMES
    for index, row in enumerate(csv.reader(head, delimiter=delimiter, skipinitialspace=True)):
        cells = [_clean(cell) for cell in row]
        if header := _header_names(cells):
            names = header
        elif _is_data(cells):
            return Layout(delimiter, index, names)
    raise ValueError(f"it has no row of a label, {COUNTS} counts and {CATEGORIES} categories")


def _check_widths(table: pd.DataFrame, names: list[str]) -> None:
    """Rejects rows with too few or too many cells, whose values may be in the wrong columns."""
    widths = table.notna().sum(axis=1)
    has_surplus = table.iloc[:, len(names) :].fillna("").ne("").any(axis=1)
    is_wrong = has_surplus | (widths < max(len(names), table.shape[1]))
    if is_wrong.any():
        line = is_wrong.idxmax()
        expected = len(names) if has_surplus[line] else max(len(names), table.shape[1])
        raise ValueError(
            f"line {line} has {widths[line]} columns instead of {expected}. Extra columns need a "
            "header that names label, I1 to I13 and C1 to C26, and a cell that contains the "
            "delimiter needs quotes"
        )


def _tables(file: TextIO, limit: int | None) -> Iterator[pd.DataFrame]:
    """Yields chunks of cleaned cells, with the columns NAMES and the line numbers as index."""
    layout = _find_layout(file)
    file.seek(0)
    chunks = pd.read_csv(
        file,
        sep=layout.delimiter,
        skiprows=layout.skipped_lines,
        header=None,
        dtype=object,
        na_filter=False,
        skipinitialspace=True,
        skip_blank_lines=False,
        chunksize=min(CHUNK_ROWS, limit or CHUNK_ROWS),
        engine="python",  # The C engine would silently pad a short row with empty cells.
    )
    for chunk in chunks:
        chunk.index += layout.skipped_lines + 1
        cells = _convert(chunk.fillna(""), lambda values: values.map(_clean))
        table = pd.DataFrame(cells, chunk.index, dtype=object).mask(chunk.isna())
        table = table[(cells != "").any(axis=1)].iloc[:limit]
        _check_widths(table, layout.names)
        yield table[[layout.names.index(name) for name in NAMES]].set_axis(NAMES, axis=1)
        if limit is not None and (limit := limit - len(table)) == 0:
            return


def _describe_first(table: pd.DataFrame, is_wrong: np.ndarray) -> str:
    row, column = np.argwhere(is_wrong)[0]
    return f"line {table.index[row]} has {table.iat[row, column]!r} as its {table.columns[column]}"


def _labels(table: pd.DataFrame) -> np.ndarray:
    cells = table[["label"]]
    digits = cells.replace({"false": "0", "true": "1", ",": "."}, regex=True)
    labels = _convert(digits, NOTATIONS[0].parse)
    if (is_wrong := ~np.isin(labels, (0, 1))).any():
        raise ValueError(f"{_describe_first(cells, is_wrong)}, which must be 0 or 1")
    return labels[:, 0]


def _counts(table: pd.DataFrame, notations: list[Notation]) -> tuple[np.ndarray, list[Notation]]:
    """Returns the counts, and those of the notations in which all of them are whole numbers.

    Counts have no fractions, so 1.234 means 1234. Only a value such as 1.000 fits both notations.
    """
    cells = table[COUNT_NAMES].replace("", "0")
    readings = {notation: _convert(cells, notation.parse) for notation in notations}
    fitting = [notation for notation in notations if not np.isnan(readings[notation]).any()]
    if not fitting:
        is_wrong = min(map(np.isnan, readings.values()), key=np.sum)
        raise ValueError(
            f"{_describe_first(cells, is_wrong)}, which is not a whole number in the notation of "
            "the other counts"
        )
    if (is_ambiguous := readings[fitting[0]] != readings[fitting[-1]]).any():
        raise ValueError(
            f"{_describe_first(cells, is_ambiguous)}, where the mark may separate thousands or "
            "decimals. Save the counts without either"
        )
    return readings[fitting[0]], fitting


def _codes(table: pd.DataFrame) -> np.ndarray:
    def hashes(values: pd.Series) -> np.ndarray:
        return np.array([zlib.crc32(value.encode()) for value in values], np.int64)

    return _convert(table[CATEGORY_NAMES], hashes)


def read_clicks(path: Path, limit: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the labels, the logarithms of the counts, and a hash of each category."""
    labels, logarithms, codes, notations = [], [], [], NOTATIONS
    try:
        with open_text(path) as file:
            for table in _tables(file, limit):
                labels.append(torch.tensor(_labels(table)).float())
                counts, notations = _counts(table, notations)
                logarithms.append(torch.tensor(counts).clamp(min=0).log1p().float())
                codes.append(torch.tensor(_codes(table)))
    except (ValueError, csv.Error) as error:
        sys.exit(f"cannot read {path}: {error}")
    return torch.cat(labels), torch.cat(logarithms), torch.cat(codes)


def write_synthetic(path: Path, rows: int) -> Path:
    """Writes made-up clicks, which depend on one count and on three of the categories."""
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
