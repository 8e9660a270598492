"""Finds, reads and writes the examples' images."""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from sklearn.datasets import load_digits
from torch import Tensor

from common.text import composed

SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
}


def find_images(path: Path) -> list[Path]:
    """Returns the path itself if it is a file, or else the images below it, except hidden ones."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        sys.exit(f"{path} does not exist")

    def is_image(file: Path) -> bool:
        is_hidden = any(part.startswith((".", "__MACOSX")) for part in file.relative_to(path).parts)
        return file.suffix.lower() in SUFFIXES and file.is_file() and not is_hidden

    files = sorted(filter(is_image, path.rglob("*")), key=lambda file: Path(composed(str(file))))
    if not files:
        sys.exit(f"{path} holds no image that ends in {', '.join(sorted(SUFFIXES))}")
    return files


def find_classes(folder: Path) -> tuple[list[Path], list[int], list[str]]:
    """Returns the images in the subfolders, each image's class, and the names of the classes."""
    files = [file for file in find_images(folder) if file != folder and file.parent != folder]
    owners = [composed(file.relative_to(folder).parts[0]) for file in files]
    names = sorted(set(owners))
    if len(names) < 2:
        sys.exit(f"{folder} needs a subfolder of images for each class, but has {len(names)}")
    numbers = {name: number for number, name in enumerate(names)}
    return files, [numbers[owner] for owner in owners], names


def read_image(path: Path, side: int) -> Tensor:
    """Returns the image's central square, upright and resized, as RGB values from 0 to 1."""
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I;16") or (image.mode, opened.format) == ("I", "PPM"):
                # Pillow's conversion to RGB would clip 16-bit values at 255 instead of scaling.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            # Transparent pixels become white, as an image viewer shows them.
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        sys.exit(f"cannot read the image {path}: {error}")
    square = ImageOps.fit(image.convert("RGB"), (side, side), Image.Resampling.BICUBIC)
    return torch.tensor(np.asarray(square)).permute(2, 0, 1) / 255


def write_digits(folder: Path) -> Path:
    """Saves scikit-learn's 1,797 handwritten digits, with a subfolder for each digit.

    The data set is by E. Alpaydin and C. Kaynak.
    """
    digits = load_digits()
    for number, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        (folder / str(digit)).mkdir(exist_ok=True)
        image = Image.fromarray((pixels * 255 / 16).astype(np.uint8))
        image.save(folder / str(digit) / f"{number}.png")
    return folder


def write_grid(images: Tensor, path: Path, columns: int) -> None:
    """Saves RGB images with values from 0 to 1 as one picture, with a grey frame around each."""
    framed = torch.nn.functional.pad(images.cpu(), (1, 1, 1, 1), value=0.5)
    rows = [torch.cat(row.unbind(), dim=2) for row in framed.split(columns)]
    pixels = (torch.cat(rows, dim=1).clamp(0, 1) * 255).round().byte()
    Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(path)
