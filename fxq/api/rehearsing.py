"""Exporting a model once before it trains, so that no refusal comes after the work is spent."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress

from fxq._support.distributed import across_ranks
from fxq._support.threads import silenced
from fxq.api.exporting import output_files
from fxq.errors import FxqError, first_line
from fxq.planning.backend import Backend


def refusal_of(export: Callable[[str], None], backend: Backend, *, prefers_folder: bool) -> str | None:
    """What `export` says against a file or a folder. Where the back end writes only the other, against that."""
    with tempfile.TemporaryDirectory(prefix="fxq-") as scratch, across_ranks(False), silenced():
        file = f"{scratch}{os.sep}model"
        path, other = (f"{file}/", file) if prefers_folder else (file, f"{file}/")
        if not _takes(backend, path) and not _takes(backend, path := other):
            return None  # it needs options, which only the user knows
        try:
            export(path)
        except Exception as error:  # a user's back end may raise anything
            said = str(error) if isinstance(error, FxqError) else f"{first_line(error)}."
            return said.replace(scratch + os.sep, "")
    return None


def _takes(backend: Backend, path: str) -> bool:
    with suppress(FxqError):
        output_files(backend, path, {})
        return True
    return False
