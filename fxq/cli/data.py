"""Reading the data that the command line names, in the way that the model calls for."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fxq.capture.batches import Binder
from fxq.capture.tracing import binder_for
from fxq.cli import arrays
from fxq.cli.audio import SOUNDS
from fxq.cli.channels import takes_grey
from fxq.cli.folders import all_files, files_of
from fxq.cli.images import IMAGES, as_frames, check_depth, read_image
from fxq.cli.models import Source, load_callable
from fxq.cli.reading import Reading, counted
from fxq.cli.sampling import batched
from fxq.cli.texts import TEXTS
from fxq.errors import FxqError


@dataclass(frozen=True)
class DataOptions:
    """What the flags of the same names say."""

    samples: int
    batch_size: int
    image_size: int | None = None
    inputs: str | None = None
    columns: Sequence[str] = ()

    @staticmethod
    def of(arguments: argparse.Namespace) -> "DataOptions":
        return DataOptions(
            arguments.samples, arguments.batch_size, arguments.image_size, arguments.inputs, arguments.columns
        )


def data_files(path: Path) -> list[Path]:
    """Those that may be read, before the model is known. Text beside images or sounds may be an earlier report."""
    if not path.is_dir():
        return [path]
    files = list(filter(os.path.isfile, all_files(path)))
    media = [file for file in files if SOUNDS.is_readable(file) or IMAGES.is_readable(file)]
    return media or list(filter(TEXTS.is_readable, files))


def read_data(path: Path, source: Source, options: DataOptions, *, takes_frames: bool = False) -> Reading:
    """Batches of at most `options.samples` samples in all. Images and sounds are decoded only as they are needed.

    `takes_frames` is whether the quantized model takes uint8 frames, and normalizes them itself.
    """
    if not path.is_dir() and not path.is_file():
        raise FxqError(f"There is no file or folder {path}. Check --data.")
    bind = binder_for(source.model, load_callable(options.inputs) if options.inputs else None)
    if path.is_file() and path.suffix.lower() in arrays.SUFFIXES:
        return arrays.read_arrays(path, bind, options.columns, options.samples, options.batch_size)
    if source.from_texts:
        return source.from_texts(path, options.columns, options.samples, options.batch_size)
    if path.is_file():
        raise FxqError(
            f"{path} would be read as text, but the model has no tokenizer. "
            "Give a folder of images or sounds, or .npy, .npz or .safetensors."
        )
    if options.columns:
        raise FxqError(f"{path} is read as a folder of images or sounds, which has no columns. Leave out --column.")
    if source.from_sounds:
        files, passed_over = files_of(SOUNDS, path)
        batches = map(source.from_sounds, batched(files, options.samples, options.batch_size))
        return Reading(batches, f"{counted(len(files), 'sound', at_most=options.samples)} in {path}", passed_over)
    return _read_images(path, source, options, bind, takes_frames)


def _read_images(folder: Path, source: Source, options: DataOptions, bind: Binder, takes_frames: bool) -> Reading:
    if source.from_images and options.image_size:
        raise FxqError("This model brings its own preprocessing of images. Leave out --image-size.")
    files, passed_over = files_of(IMAGES, folder)
    groups = batched(files, options.samples, options.batch_size)
    check_depth(folder, (file for group in groups for file in group))

    def batch(group: Sequence[Path], mode: str, is_raw: bool) -> Any:
        images = [read_image(file, mode) for file in group]
        if source.from_images:
            return source.from_images(images)
        frames = as_frames(images, options.image_size)
        # Floats would be taken for normalized images. A function of the user's gets them, and may make them so.
        return frames if is_raw and not options.inputs else frames.permute(0, 3, 1, 2).contiguous() / 255

    is_grey = takes_grey(source.model, bind, lambda mode: batch(groups[0], mode, bool(bind.pixels)), len(groups[0]))
    return Reading(
        (batch(group, "L" if is_grey else "RGB", takes_frames) for group in groups),
        f"{counted(len(files), 'image', at_most=options.samples)} in {folder}, as {'grey' if is_grey else 'RGB'}",
        passed_over,
    )
