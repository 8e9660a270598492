"""The examples read files as people save them, or name what is wrong."""

import math

import numpy as np
import pytest
import torch
from PIL import Image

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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text(tmp_path, encoding):
    (tmp_path / "text").write_bytes("café\r\nau lait\r\n".encode(encoding))
    assert read_text(tmp_path / "text") == "café\nau lait\n"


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
    ("rows", "message"),
    [
        ([ROWS[0], ROWS[1][:-3]], "line 2 .* 37 columns"),
        ([["2", *ROWS[0][1:]], ROWS[1]], "line 1 .* label is '2'"),
        ([ROWS[0], ["0", "many", *ROWS[1][2:]]], "line 2 .*'many'"),
        ([ROWS[0], ["0", "1.234", *ROWS[1][2:]]], "line 2 .* whole number"),
        ([HEADER], "no row of a label"),
    ],
)
def test_a_bad_row_is_named(tmp_path, rows, message):
    (tmp_path / "clicks").write_text(table(rows))
    with pytest.raises(SystemExit, match=message):
        read_clicks(tmp_path / "clicks")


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


def test_a_photograph_is_turned_upright(tmp_path):
    image, exif = Image.fromarray(np.array([[255, 255], [0, 0]], np.uint8)), Image.Exif()
    exif[0x0112] = 3  # Upside down.
    image.save(tmp_path / "image.png", exif=exif)
    assert read_image(tmp_path / "image.png", 2)[0].tolist() == [[0, 0], [1, 1]]
