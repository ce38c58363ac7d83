"""Keeping a command's outputs off the files that it reads."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import safetensors

from fxq._support.files import writable
from fxq.errors import FxqError

_OUTPUT_SUFFIXES = {".onnx", ".data", ".encodings", ".table", ".fxq", ".html", ".htm"}

_opened: ContextVar[set[str] | None] = ContextVar("fxq_opened", default=None)


class Inputs:
    """What a command reads: the files and model folders that it names, and what the user's code opens or imports."""

    def __init__(self, files: Iterable[Path], model_folder: Path | None) -> None:
        self._files, self._model_folder = set(map(str, files)), model_folder

    @contextmanager
    def watching(self) -> Iterator[None]:
        _install_hook()
        token, imported = _opened.set(self._files), set(sys.modules)
        try:
            yield
        finally:
            _opened.reset(token)
            # Python does not open the source of a module that it has compiled before.
            modules = (sys.modules[name] for name in sys.modules.keys() - imported)
            self._files |= {file for module in modules if (file := getattr(module, "__dict__", {}).get("__file__"))}

    def check_spared_by(self, outputs: Sequence[Path]) -> None:
        for index, output in enumerate(outputs):
            if writable(output).resolve() in map(Path.resolve, outputs[:index]):
                raise FxqError(f"One output would overwrite another, at {output}. Give each its own name.")
            if output.exists() and (self._was_read(output) or self._belongs_to_model(output)):
                raise FxqError(f"Writing {output} would overwrite a file of the model or the data. Name another.")

    def _was_read(self, output: Path) -> bool:
        status = output.stat()
        for file in self._files:
            with suppress(OSError, ValueError):
                if os.path.samestat(status, Path(file).stat()):
                    return True
        return False

    def _belongs_to_model(self, output: Path) -> bool:
        """Native libraries read weights and tokenizers where Python does not see it."""
        with suppress(safetensors.SafetensorError, OSError), safetensors.safe_open(output, "pt") as file:
            return "fxq.version" not in (file.metadata() or {})
        files = self._model_folder.rglob("*") if self._model_folder else ()
        return any(file.is_file() and file.samefile(output) for file in files) and not _is_earlier_output(output)


def _is_earlier_output(file: Path) -> bool:
    if file.suffix.lower() == ".json":
        with suppress(OSError, ValueError, TypeError):
            return {"verdict", "layers"} <= set(json.loads(file.read_bytes()))
    return file.suffix.lower() in _OUTPUT_SUFFIXES


@cache
def _install_hook() -> None:
    """Once, since Python cannot remove it."""

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (opened := _opened.get()) is not None and not isinstance(arguments[0], int):
            opened.add(os.fsdecode(arguments[0]))

    sys.addaudithook(note)
