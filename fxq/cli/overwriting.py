"""Keeping a command's outputs off the user's files."""

from collections.abc import Callable, Sequence
from pathlib import Path

from fxq._support.files import writable
from fxq.api.targets import BACKENDS
from fxq.cli.data import data_files
from fxq.cli.models import folder_of
from fxq.errors import FxqError

_OUTPUT_SUFFIXES = (
    ".onnx", ".onnx.data", ".encodings", ".param", ".table", ".fxq", ".html", ".htm",
    *(backend._suffix for backend in BACKENDS.values() if backend._suffix),
)  # fmt: skip


def input_files(data: Path, model: str | None) -> list[Path]:
    """Those of the data and of the model's folder, less earlier outputs in there."""
    in_folder = folder.rglob("*") if model and (folder := folder_of(model)) else ()
    return [*data_files(data), *(file for file in in_folder if not _is_output(file))]


def check_outputs(outputs: Sequence[Path], inputs: Sequence[Path], may_replace: Callable[[Path], bool]) -> None:
    """An output may replace only what is no input, and is named like an output or passes `may_replace`.

    So the user's code and the files that it opens are safe too, though the command does not know them.
    """
    for index, output in enumerate(outputs):
        if (target := writable(output).resolve()) in map(Path.resolve, outputs[:index]):
            raise FxqError(f"One output would overwrite another, at {output}. Give each its own name.")
        if not output.exists():
            continue
        if any(file.exists() and file.samefile(output) for file in inputs):
            raise FxqError(f"Writing {output} would overwrite a file of the model or the data. Name another.")
        if not (_is_output(target) or may_replace(output)):
            raise FxqError(
                f"Writing {output} would overwrite a file that is not named like an output of fxq. "
                "Delete it first, or name another."
            )


def _is_output(file: Path) -> bool:
    """PyTorch weights end in .bin too, so ncnn's count only beside their graph."""
    if file.suffix == ".bin":
        return file.with_suffix(".param").exists()
    return file.name.lower().endswith(_OUTPUT_SUFFIXES)
