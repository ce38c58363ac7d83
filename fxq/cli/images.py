"""Finding the images in a folder, and reading them as 8-bit RGB."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fxq._support.extras import require
from fxq.errors import FxqError, first_line

_SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_HIGHEST_12_BIT, _HIGHEST_16_BIT = 4095, 65535
_WAY_OUT = "Scale the images as the model expects them, and give them as .npy."


def image_files(folder: Path) -> list[Path]:
    def is_hidden(file: Path) -> bool:
        return any(part.startswith(".") or part == "__MACOSX" for part in file.relative_to(folder).parts)

    found = itertools.chain(folder.rglob("*"), *(link.rglob("*") for link in folder.iterdir() if link.is_symlink()))
    files = sorted(
        {file for file in found if file.suffix.lower() in _SUFFIXES and file.is_file() and not is_hidden(file)}
    )
    if not files:
        raise FxqError(f"There are no images in {folder}. Their names end in {', '.join(sorted(_SUFFIXES))}.")
    return files


def check_depth(folder: Path, files: Iterable[Path]) -> None:
    """Cameras and scanners keep 12 bits or fewer in 16-bit files. One dark image does not tell, but all of them do."""
    for file in files:
        with _opened(file) as image:
            if not _has_16_bits(image) or np.asarray(image).max() > _HIGHEST_12_BIT:
                return
    raise FxqError(
        f"The images in {folder} have 16 bits but no value above {_HIGHEST_12_BIT}, so are nearly black. {_WAY_OUT}"
    )


def read_image(file: Path) -> Any:
    with _opened(file) as stored:
        image = require("PIL.ImageOps", "timm").exif_transpose(stored)
        if stored.mode == "F" or stored.mode.startswith("I"):  # `convert` would clip these, not scale them
            values = np.asarray(image, dtype=np.float64)
            white = _HIGHEST_16_BIT if _has_16_bits(stored) else _white(file, values)
            image = require("PIL.Image", "timm").fromarray((values * (255 / white)).round().astype(np.uint8))
        return image.convert("RGB")


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    images = require("PIL.Image", "timm")
    try:
        with images.open(file) as image:
            yield image
    except (OSError, ValueError, images.DecompressionBombError) as error:
        raise FxqError(f"Cannot read the image {file}: {first_line(error)}. Repair or remove it.") from error


def _has_16_bits(image: Any) -> bool:
    """Pillow widens these two formats to 32 bits."""
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))


def _white(file: Path, values: Any) -> int:
    """Floats and 32-bit integers have no full scale, so only the two usual ranges are taken."""
    low, high = values.min(), values.max()
    if low >= 0 and high <= 1:
        return 1
    if low >= 0 and high <= 255 and (values == values.round()).all():
        return 255
    raise FxqError(f"{file} holds values from {low:g} to {high:g}, and does not say which is white. {_WAY_OUT}")
