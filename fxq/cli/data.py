"""Reading the calibration data that the command line names."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch

from fxq.capture.batches import LABEL_KEYS
from fxq.capture.tracing import binder_for
from fxq.cli.audio import audio_files
from fxq.cli.images import check_depth, image_files, read_image
from fxq.cli.models import Source, plain_images
from fxq.cli.sampling import batched
from fxq.cli.texts import read_texts
from fxq.errors import FxqError, first_line

_ARRAY_SUFFIXES = {".npy", ".npz", ".safetensors"}


def data_files(path: Path) -> list[Path]:
    return (audio_files(path) or image_files(path)) if path.is_dir() else [path]


def read_batches(
    path: Path,
    source: Source,
    *,
    samples: int,
    batch_size: int,
    image_size: int | None,
    inputs: str | None = None,
    columns: Sequence[str] = (),
) -> Iterator[Any]:
    """Batches of at most `samples` samples in all. Images are decoded only as they are needed.

    `inputs` names the user's function that will pick the model's arguments from each batch.
    """
    if path.is_dir() and source.from_sounds:
        if not (files := audio_files(path)):
            raise FxqError(f"{path} holds no sound files. Give a folder of WAV, FLAC, Ogg or MP3.")
        return map(source.from_sounds, batched(files, samples, batch_size))
    if path.is_dir():
        if source.from_texts or (source.from_images and image_size):
            raise FxqError(
                f"This model brings its own preprocessing of {'text' if source.from_texts else 'images'}. "
                + ("Give a text file." if source.from_texts else "Leave out --image-size.")
            )
        convert = source.from_images or (lambda images: plain_images(images, image_size))
        groups = batched(image_files(path), samples, batch_size)
        check_depth(path, (file for files in groups for file in files))
        return (convert([read_image(file) for file in files]) for files in groups)
    if not path.is_file():
        raise FxqError(f"There is no file or folder {path}. Check --data.")
    if path.suffix.lower() in _ARRAY_SUFFIXES:
        arrays = _read_arrays(path)
        if not inputs:
            _check_all_are_taken(path, arrays, source)
        chosen = batched(range(len(next(iter(arrays.values())))), samples, batch_size)
        return (_as_batch({name: array[indices] for name, array in arrays.items()}) for indices in chosen)
    if source.from_texts is None:
        raise FxqError(
            f"{path} would be read as text, but the model has no tokenizer. "
            "Give a folder of images or sounds, or .npy, .npz or .safetensors."
        )
    return source.from_texts(read_texts(path, columns), samples, batch_size)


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
