"""Reading the calibration data that the command line names."""

import itertools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.torch

from fxq._support.extras import require
from fxq.capture.batches import LABEL_KEYS
from fxq.cli.models import Source, plain_images
from fxq.errors import FxqError, first_line

T = TypeVar("T")

_IMAGE_SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_ARRAY_SUFFIXES = {".npy", ".npz", ".safetensors"}
_TABLE_SUFFIXES = {".csv", ".json", ".jsonl", ".parquet", ".tsv", ".xlsx"}
_MOST_TEXT_BYTES = 1 << 30


def read_batches(path: Path, source: Source, *, samples: int, batch_size: int, image_size: int | None) -> Iterator[Any]:
    """Batches of at most `samples` samples in all. Images are decoded only as they are needed."""
    if path.is_dir():
        if source.from_texts or (source.from_images and image_size):
            raise FxqError(
                f"This model brings its own preprocessing of {'text' if source.from_texts else 'images'}. "
                + ("Give a text file." if source.from_texts else "Leave out --image-size.")
            )
        convert = source.from_images or (lambda images: plain_images(images, image_size))
        return (
            convert([_read_image(file) for file in files])
            for files in _batched(_image_files(path), samples, batch_size)
        )
    if not path.is_file():
        raise FxqError(f"There is no file or folder {path}. Check --data.")
    if path.suffix.lower() in _ARRAY_SUFFIXES:
        arrays = _read_arrays(path)
        chosen = _batched(range(len(next(iter(arrays.values())))), samples, batch_size)
        return (_as_batch({name: array[indices] for name, array in arrays.items()}) for indices in chosen)
    if source.from_texts is None:
        raise FxqError(
            f"{path} would be read as text, but the model has no tokenizer. "
            "Give a folder of images, or .npy, .npz or .safetensors."
        )
    return map(source.from_texts, _batched(_read_lines(path), samples, batch_size))


def _batched(items: Sequence[T], samples: int, batch_size: int) -> list[list[T]]:
    # Data is often sorted by class, so the first samples would not be typical.
    chosen = [items[index] for index in sorted(random.Random(0).sample(range(len(items)), min(samples, len(items))))]
    return [chosen[start : start + batch_size] for start in range(0, len(chosen), batch_size)]


def _image_files(folder: Path) -> list[Path]:
    def is_hidden(file: Path) -> bool:
        return any(part.startswith(".") or part == "__MACOSX" for part in file.relative_to(folder).parts)

    found = itertools.chain(folder.rglob("*"), *(link.rglob("*") for link in folder.iterdir() if link.is_symlink()))
    files = sorted(
        {file for file in found if file.suffix.lower() in _IMAGE_SUFFIXES and file.is_file() and not is_hidden(file)}
    )
    if not files:
        raise FxqError(f"There are no images in {folder}. Their names end in {', '.join(sorted(_IMAGE_SUFFIXES))}.")
    return files


def _read_image(file: Path) -> Any:
    images, operations = require("PIL.Image", "timm"), require("PIL.ImageOps", "timm")
    try:
        with images.open(file) as stored:
            image = operations.exif_transpose(stored)
            if image.mode.startswith("I;16"):  # `convert` would clip these at 255
                image = images.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return image.convert("RGB")
    except (OSError, ValueError, images.DecompressionBombError) as error:
        raise FxqError(f"Cannot read the image {file}: {first_line(error)}. Repair or remove it.") from error


def _read_lines(path: Path) -> list[str]:
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise FxqError(f"{path} has columns or fields. Save the text alone as .txt, one sample a line.")
    if path.stat().st_size > _MOST_TEXT_BYTES:
        raise FxqError(f"{path} is over 1 GiB. A few hundred typical lines are enough.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise FxqError(f"Cannot read {path} as UTF-8 text: {first_line(error)}. Save it as UTF-8.") from error
    if "\0" in text:
        raise FxqError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    if not (lines := [stripped for line in text.split("\n") if (stripped := line.strip())]):
        raise FxqError(f"{path} holds no text. Write one sample on each line.")
    return lines


def _read_arrays(path: Path) -> dict[str, Any]:
    try:
        if path.suffix.lower() == ".safetensors":
            arrays: dict[str, Any] = safetensors.torch.load_file(path)
        else:
            loaded = np.load(path, mmap_mode="r", allow_pickle=False)
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except Exception as error:  # each of these readers has errors of its own
        raise FxqError(
            f"Cannot read {path}: {first_line(error)}. Save plain numeric arrays, without pickle."
        ) from error
    lengths = {name: len(array) if array.ndim else 0 for name, array in arrays.items()}
    if len(set(lengths.values())) != 1 or 0 in lengths.values():
        raise FxqError(f"The arrays in {path} must each have one row for each sample, but have {lengths}.")
    return arrays


def _as_batch(arrays: dict[str, Any]) -> Any:
    """Arrays go to the model by name, unless there is only one, or NumPy made the names up."""
    inputs = {name: array for name, array in arrays.items() if name not in LABEL_KEYS}
    return tuple(inputs.values()) if len(inputs) == 1 or all(name.startswith("arr_") for name in inputs) else arrays
