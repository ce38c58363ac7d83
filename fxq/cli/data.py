"""Reading the calibration data that the command line names."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.torch

from fxq.capture.batches import LABEL_KEYS
from fxq.capture.tracing import binder_for
from fxq.cli.images import check_depth, image_files, read_image
from fxq.cli.models import Source, plain_images
from fxq.errors import FxqError, first_line

T = TypeVar("T")

_ARRAY_SUFFIXES = {".npy", ".npz", ".safetensors"}
_TABLE_SUFFIXES = {".csv", ".json", ".jsonl", ".parquet", ".tsv", ".xlsx"}
_MOST_TEXT_BYTES = 1 << 30


def data_files(path: Path) -> list[Path]:
    return image_files(path) if path.is_dir() else [path]


def read_batches(
    path: Path, source: Source, *, samples: int, batch_size: int, image_size: int | None, inputs: str | None = None
) -> Iterator[Any]:
    """Batches of at most `samples` samples in all. Images are decoded only as they are needed.

    `inputs` names the user's function that will pick the model's arguments from each batch.
    """
    if path.is_dir():
        if source.from_texts or (source.from_images and image_size):
            raise FxqError(
                f"This model brings its own preprocessing of {'text' if source.from_texts else 'images'}. "
                + ("Give a text file." if source.from_texts else "Leave out --image-size.")
            )
        convert = source.from_images or (lambda images: plain_images(images, image_size))
        groups = _batched(image_files(path), samples, batch_size)
        check_depth(path, (file for files in groups for file in files))
        return (convert([read_image(file) for file in files]) for files in groups)
    if not path.is_file():
        raise FxqError(f"There is no file or folder {path}. Check --data.")
    if path.suffix.lower() in _ARRAY_SUFFIXES:
        arrays = _read_arrays(path)
        if not inputs:
            _check_all_are_taken(path, arrays, source)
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


def _check_all_are_taken(path: Path, arrays: dict[str, Any], source: Source) -> None:
    """Binding drops what the model has no parameter for. Only targets may go that way: one array, unlike the inputs."""
    batch = _as_batch({name: array[:1] for name, array in arrays.items()})
    if not isinstance(batch, tuple) or len(batch) < 2:
        return
    taken = len(binder_for(source.model, None)(batch))
    if len(batch) - taken > (batch[-1].shape != batch[0].shape):
        raise FxqError(
            f"{path} holds {len(batch)} arrays, but the model takes {taken}. If they are samples or batches, join them "
            "into one array. Otherwise name the targets 'labels', or pick the model's arguments with --inputs."
        )


def _as_batch(arrays: dict[str, Any]) -> Any:
    """Arrays go to the model by name, unless there is only one, or NumPy made the names up."""
    inputs = {name: array for name, array in arrays.items() if name not in LABEL_KEYS}
    return tuple(inputs.values()) if len(inputs) == 1 or all(name.startswith("arr_") for name in inputs) else arrays
