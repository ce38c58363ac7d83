"""Reading image files at 8 bits."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fxq._support.extras import require
from fxq.cli.folders import Kind
from fxq.errors import FxqError, first_line

# Pillow knows these too, but they are documents, icons or containers. To draw EPS, it would run the file as a program.
_NOT_PHOTOS = {"BUFR", "CUR", "EPS", "GRIB", "HDF5", "ICNS", "ICO", "IPTC", "MPEG", "PALM", "PDF", "WMF"}
_UNREADABLE = {
    ".arw", ".avif", ".cr2", ".cr3", ".dcm", ".dng", ".exr", ".hdr", ".heic", ".heif", ".hif", ".jxl", ".nef", ".orf",
    ".pef", ".raf", ".raw", ".rw2",
}  # fmt: skip
_HIGHEST_12_BIT, _HIGHEST_16_BIT = 4095, 65535
_WAY_OUT = "Scale the images as the model expects them, and give them as .npy."


def _is_image(file: Path) -> bool:
    """By its suffix or, as downloads may have none, by its content."""
    if file.suffix:
        return file.suffix.lower() in _suffixes()
    try:
        with _opened(file):
            return True
    except FxqError:
        return False


IMAGES = Kind("image", _is_image, _UNREADABLE, "JPEG or PNG")


def check_depth(folder: Path, files: Iterable[Path]) -> None:
    """Cameras and scanners keep 12 bits or fewer in 16-bit files. One dark image does not tell, but all of them do."""
    for file in files:
        with _opened(file) as image:
            if _is_16_bit_colour(image):
                brightest = (int(np.asarray(image.convert("RGB")).max()) - 1) << 8  # it may have been rounded up
            elif _is_16_bit_grey(image):
                brightest = np.asarray(image).max()
            else:
                return
            if brightest > _HIGHEST_12_BIT:
                return
    raise FxqError(
        f"The images in {folder} have 16 bits but no value above {_HIGHEST_12_BIT}, so are nearly black. {_WAY_OUT}"
    )


def read_image(file: Path, mode: str) -> Any:
    """Upright, in one of Pillow's modes."""
    with _opened(file) as stored:
        image = require("PIL.ImageOps", "timm").exif_transpose(stored)
        if stored.mode == "F" or stored.mode.startswith("I"):  # `convert` would clip these, not scale them
            values = np.asarray(image, dtype=np.float64)
            white = _HIGHEST_16_BIT if _is_16_bit_grey(stored) else _white(file, values)
            image = require("PIL.Image", "timm").fromarray((values * (255 / white)).round().astype(np.uint8))
        return image.convert(mode)


def as_frames(images: list[Any], size: int | None) -> torch.Tensor:
    """uint8, with the channels last."""
    if size:
        images = [require("PIL.ImageOps", "timm").fit(image, (size, size)) for image in images]
    if len(sizes := {image.size for image in images}) > 1:
        raise FxqError(f"The images differ in size, such as {sizes.pop()} and {sizes.pop()}. Give --image-size.")
    return torch.from_numpy(np.stack([np.atleast_3d(image) for image in images]))


@functools.cache
def _suffixes() -> set[str]:
    formats = require("PIL.Image", "timm").registered_extensions()
    return {suffix for suffix, name in formats.items() if name not in _NOT_PHOTOS}


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    images = require("PIL.Image", "timm")
    images.init()
    try:
        with images.open(file, formats=[name for name in images.ID if name not in _NOT_PHOTOS]) as image:
            yield image
    # Pillow's decoders raise each of these for a damaged file.
    except (OSError, ValueError, SyntaxError, RuntimeError, images.DecompressionBombError) as error:
        raise FxqError(f"Cannot read the image {file}: {first_line(error)}. Repair or remove it.") from error


def _is_16_bit_grey(image: Any) -> bool:
    """Pillow widens these two formats to 32 bits."""
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))


def _is_16_bit_colour(image: Any) -> bool:
    """Pillow keeps the high byte of these. Only what it will tell the decoder shows that there were two."""
    return image.mode in ("RGB", "RGBA") and any(sign in str(image.tile[:1]) for sign in (";16", "'RGB', 65535"))


def _white(file: Path, values: Any) -> int:
    """Floats and 32-bit integers have no full scale, so only the two usual ranges are taken."""
    low, high = values.min(), values.max()
    if low >= 0 and high <= 1:
        return 1
    if low >= 0 and high <= 255 and (values == values.round()).all():
        return 255
    raise FxqError(f"{file} holds values from {low:g} to {high:g}, and does not say which is white. {_WAY_OUT}")
