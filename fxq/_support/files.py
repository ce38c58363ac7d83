"""Atomic writing."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fxq.errors import FxqError

PathLike = str | os.PathLike[str]


def writable(path: PathLike) -> Path:
    """Refuse a destination that cannot work, before long work is spent on it."""
    destination = Path(path)
    if destination.is_dir():
        raise FxqError(f"Cannot write {destination}: it is a folder. Name a file.")
    if not destination.parent.is_dir():
        raise FxqError(f"Cannot write {destination}: there is no folder {destination.parent}. Create it first.")
    return destination


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path of the same name. On success it replaces `path`, after any files written beside it."""
    destination = writable(path)
    try:
        with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".fxq-") as folder:
            scratch = Path(folder, destination.name)
            yield scratch
            for file in sorted(Path(folder).iterdir(), key=lambda file: file == scratch):
                file.replace(destination.with_name(file.name))
    except OSError as error:
        raise FxqError(f"Cannot write {destination}: {error.strerror or error}. Choose another place.") from error
