"""Finding a call's line of code again in another process, where its file may have moved or been edited."""

import functools
import importlib
import linecache
import sys
from typing import Any, Self

from fxq.errors import FxqError


class MovablePlace(str):
    """A place, as "file:line", that unpickles as the line with the same text in the same module."""

    text: str
    rank: int  # among the file's lines with that text
    total: int

    def __new__(cls, place: str) -> Self:
        self, (file, _, line) = super().__new__(cls, place), place.rpartition(":")
        self.text = linecache.getline(file, int(line)).strip()
        alike = _lines_with(file, self.text) if self.text else [int(line)]
        self.rank, self.total = alike.index(int(line)), len(alike)
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        file = self.rpartition(":")[0]
        if not self.text:  # its source is not at hand
            return MovablePlace, (str(self),)
        return _found, (_module_in(file), file, self.text, self.rank, self.total)


def _found(module: str | None, file: str, text: str, rank: int, total: int) -> MovablePlace:
    file = getattr(importlib.import_module(module), "__file__", file) if module else file
    if len(alike := _lines_with(file, text)) != total:
        raise FxqError(
            f"The line `{text}` of {file} has changed since this model was prepared, so its quantizers would not run. "
            "Unpickle it with the earlier code, and move its state_dict to a model that you prepare anew."
        )
    return MovablePlace(f"{file}:{alike[rank]}")


@functools.lru_cache(maxsize=4096)
def _lines_with(file: str, text: str) -> list[int]:
    return [number for number, line in enumerate(linecache.getlines(file), 1) if line.strip() == text]


@functools.lru_cache(maxsize=256)
def _module_in(file: str) -> str | None:
    modules = list(sys.modules.items())
    return next((name for name, module in modules if getattr(module, "__dict__", {}).get("__file__") == file), None)
