"""The examples read files as people save them, or name what is wrong."""

import math
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from common import criteo
from common.criteo import read_clicks
from common.images import find_classes, read_image
from common.text import read_text

ROWS = [
    ["1", "3", "", *["0"] * 11, "68fd1e64", "", *["0a1b"] * 23, "9727dd16"],
    ["0", "", "-1", *["7"] * 11, "", "80e26c9b", *["0a1b"] * 23, ""],
]
HEADER = ["label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]


def table(rows=ROWS, delimiter="\t", end="\n"):
    return "".join(delimiter.join(row) + end for row in rows)


def with_counts(*counts):
    """Returns a row for each count, which is that row's I1."""
    return [[ROWS[0][0], count, *ROWS[0][2:]] for count in counts]


def read(folder, text, limit=None):
    (folder / "clicks").write_text(text, encoding="utf-8")
    return read_clicks(folder / "clicks", limit)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_text(tmp_path, encoding):
    (tmp_path / "text").write_bytes("café\r\nau lait\r\n".encode(encoding))
    assert read_text(tmp_path / "text") == "café\nau lait\n"


def test_decomposed_text_is_composed(tmp_path):
    (tmp_path / "text").write_bytes(unicodedata.normalize("NFD", "café").encode())
    assert read_text(tmp_path / "text") == "café"


def test_text_that_cannot_be_read_is_named(tmp_path):
    (tmp_path / "old").write_bytes("café au lait".encode("cp1252"))
    with pytest.raises(SystemExit, match="old is not UTF-8"):
        read_text(tmp_path / "old")
    with pytest.raises(SystemExit, match=r"cannot read .*absent"):
        read_text(tmp_path / "absent")


TABLES = {
    "a byte-order mark and Windows line ends": table(end="\r\n").encode("utf-8-sig"),
    "UTF-16": table().encode("utf-16"),
    "commas and a header": table([HEADER, *ROWS], ",").encode(),
    "semicolons, a title and empty rows": table(
        [["Clicks, day 1"], [], HEADER, ROWS[0], [""] * 40, ROWS[1], []], ";"
    ).encode(),
    "quotes, spaces and capitals": table(
        [[f'"{c.upper()}"' for c in row] for row in ROWS], ", "
    ).encode(),
    "whole numbers as floats": table(
        [[f"{c}.0" if c and i < 14 else c for i, c in enumerate(row)] for row in ROWS]
    ).encode(),
    "exponents": table(
        [[f"{int(c):E}" if c and i < 14 else c for i, c in enumerate(row)] for row in ROWS]
    ).encode(),
    "a delimiter at the end": table(end="\t\n").encode(),
    "a title that a spreadsheet has padded": table(
        [["Day", "12", *[""] * 38], HEADER, *ROWS], ";"
    ).encode(),
    "columns in another order": table([row[::-1] for row in [HEADER, *ROWS]]).encode(),
    "extra columns": table(
        [["id", *HEADER, "note"], ["1", *ROWS[0], '"a, b"'], ["2", *ROWS[1], ""]], ","
    ).encode(),
    "names in another spelling": table(
        [["Clicked", *(f" {name[0].lower()}_{name[1:]}" for name in HEADER[:0:-1])]]
        + [[row[0], *row[:0:-1]] for row in ROWS]
    ).encode(),
    "a header with other names": table([[f"field {i}" for i in range(40)], *ROWS]).encode(),
    "the index and the column numbers of pandas": table(
        [["", *map(str, range(40))], ["0", *ROWS[0]], ["1", *ROWS[1]]], ","
    ).encode(),
    "NA for empty cells": table([[cell or "NA" for cell in row] for row in ROWS]).encode(),
    "labels as words": table([["TRUE", *ROWS[0][1:]], ["FALSE", *ROWS[1][1:]]]).encode(),
}


@pytest.mark.parametrize("form", TABLES)
def test_clicks(tmp_path, form):
    (tmp_path / "plain").write_text(table())
    (tmp_path / "other").write_bytes(TABLES[form])
    labels, counts, codes = read_clicks(tmp_path / "other")
    assert labels.tolist() == [1, 0]
    torch.testing.assert_close(
        counts[:, :3], torch.tensor([[math.log(4), 0, 0], [0, 0, math.log(8)]])
    )
    assert codes.equal(read_clicks(tmp_path / "plain")[2])


@pytest.mark.parametrize(
    "counts",
    [
        ("1,234", "1,234,000"),
        ("1.234", "1.234.000"),
        ("1,234.00", "1,234,000.00"),
        ("1.234,00", "1.234.000,00"),
        ("1 234", "1\N{NARROW NO-BREAK SPACE}234\N{NO-BREAK SPACE}000"),
        ("1'234", "1'234'000"),
        ("1,234", "12,34,000"),
    ],
)
def test_thousands_separators(tmp_path, counts):
    rows = [[f'"{cell}"' for cell in row] for row in with_counts(*counts)]
    expected = read(tmp_path, table(with_counts("1234", "1234000")))
    torch.testing.assert_close(read(tmp_path, table(rows, ",")), expected, rtol=0, atol=0)


def test_a_decomposed_category_has_the_same_code(tmp_path):
    text = table([[*row[:-1], "Zürich"] for row in ROWS])
    assert read(tmp_path, unicodedata.normalize("NFD", text))[2].equal(read(tmp_path, text)[2])


def test_a_log_of_several_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(criteo, "CHUNK_ROWS", 2)
    # The first chunk settles what the comma of the last chunk means.
    rows = [*with_counts("1,234", "5"), [], [], *with_counts("2,000", "6", "many")]
    counts = read(tmp_path, table(rows), limit=4)[1]
    assert counts[:, 0].expm1().round().tolist() == [1234, 5, 2000, 6]
    with pytest.raises(SystemExit, match="line 7 has 'many'"):
        read(tmp_path, table(rows))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([ROWS[0], ROWS[1][:-3]], "line 2 has 37 columns instead of 40"),
        ([ROWS[0][:-3]], "line 1 has 37 columns instead of 40"),
        ([["7", *row] for row in ROWS], "line 1 has 41 columns .* need a header"),
        ([HEADER, ROWS[0], [*ROWS[1], ""]], "40 fields in line 3, saw 41"),
        ([["2", *ROWS[0][1:]], ROWS[1]], "line 1 has '2' as its label"),
        ([HEADER, [], *with_counts("3", "many")], "line 4 has 'many' as its I1"),
        (with_counts("3", "1.25"), "line 2 has '1.25' .* not a whole number"),
        (with_counts("1,234", "1.234"), "line 2 has '1.234' .* notation of the other counts"),
        (with_counts("3", "1.000"), "line 2 has '1.000' .* thousands or decimals"),
        ([row[:-1] for row in [HEADER, *ROWS]], "no column C26"),
        ([[*row, row[1]] for row in [HEADER, *ROWS]], "more than one column I1"),
        ([HEADER], "no row of a label"),
    ],
)
def test_a_bad_table_is_named(tmp_path, rows, message):
    with pytest.raises(SystemExit, match=message):
        read(tmp_path, table(rows))


def test_clicks_in_another_encoding_are_named(tmp_path):
    (tmp_path / "clicks").write_bytes(table([[*ROWS[0][:-1], "Zürich"]]).encode("cp1252"))
    with pytest.raises(SystemExit, match="clicks is not UTF-8"):
        read_clicks(tmp_path / "clicks")


def test_decomposed_folder_names_give_the_same_classes(tmp_path):
    for name in ("élan", "fox"):
        folder = tmp_path / unicodedata.normalize("NFD", name)
        folder.mkdir()
        Image.new("RGB", (4, 4)).save(folder / "image.png")
    assert find_classes(tmp_path)[1:] == ([0, 1], ["fox", "élan"])


def test_an_image_folder_with_strays(tmp_path):
    for name in ("cats/A.JPG", "cats/old/b.png", "dogs/c.Jpeg", "cover.png", ".trash/d.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (4, 4)).save(tmp_path / name)
    for name in ("cats/Thumbs.db", "dogs/._c.Jpeg", "README.txt"):
        (tmp_path / name).write_text("not an image")
    (tmp_path / "empty").mkdir()
    files, classes, names = find_classes(tmp_path)
    assert [file.name for file in files] == ["A.JPG", "b.png", "c.Jpeg"]
    assert (classes, names) == ([0, 0, 1], ["cats", "dogs"])
    with pytest.raises(SystemExit, match="a subfolder of images for each class"):
        find_classes(tmp_path / "dogs")
    with pytest.raises(SystemExit, match=r"cannot read the image .*\._c\.Jpeg"):
        read_image(tmp_path / "dogs/._c.Jpeg", 4)


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (Image.new("L", (6, 4), 51), [0.2] * 3),
        (Image.new("RGB", (4, 6), "red").convert("P"), [1, 0, 0]),
        (Image.new("RGBA", (4, 4), (9, 9, 9, 0)), [1] * 3),
        (Image.fromarray(np.full((4, 4), 51 << 8, np.uint16)), [0.2] * 3),
    ],
)
def test_kinds_of_image(tmp_path, image, expected):
    image.save(tmp_path / "image.png")
    assert read_image(tmp_path / "image.png", 2)[:, 0, 0].tolist() == pytest.approx(expected)


def test_a_16_bit_pgm_is_scaled(tmp_path):
    (tmp_path / "image.pgm").write_bytes(b"P5 2 2 65535\n" + bytes([51, 0] * 4))
    assert read_image(tmp_path / "image.pgm", 2)[:, 0, 0].tolist() == pytest.approx([0.2] * 3)


def test_a_photograph_is_turned_upright(tmp_path):
    image, exif = Image.fromarray(np.array([[255, 255], [0, 0]], np.uint8)), Image.Exif()
    exif[0x0112] = 3  # Upside down.
    image.save(tmp_path / "image.png", exif=exif)
    assert read_image(tmp_path / "image.png", 2)[0].tolist() == [[0, 0], [1, 1]]
