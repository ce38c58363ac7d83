"""What fxq raises and warns with."""

import contextlib
import difflib
import inspect
import traceback
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path

_MOST_NAMES_LISTED = 12


class FxqError(Exception):
    """A refusal. Its message names the cause and the way out."""


class AccuracyWarning(UserWarning):
    """The quantized model is far from the float model, or its figure is in doubt."""


class SpeedWarning(UserWarning):
    """The quantized model is not expected to be faster than the float model."""


class NotRunWarning(UserWarning):
    """A file was written, but could not be compared with the simulation."""


class ShapeWarning(UserWarning):
    """A file was written, but takes only one size on an axis that is dynamic in the model."""


class FolderWarning(UserWarning):
    """A folder was written, but lacks something that some libraries need."""


def suggest(name: object, valid: Iterable[str]) -> str:
    """A sentence that offers the names nearest to `name`, or the first few if none is near."""
    names = list(valid)
    if near := difflib.get_close_matches(str(name), names, cutoff=0.5):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    more = ", ..." if len(names) > _MOST_NAMES_LISTED else "."
    return f"There are: {', '.join(map(repr, names[:_MOST_NAMES_LISTED]))}{more}" if names else "There are none."


def some(names: Iterable[str], most: int = 4) -> str:
    """The first few, and the number of the others."""
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:most]) + (f" and {len(distinct) - most} more" if len(distinct) > most else "")


def check_choice(what: str, value: object, valid: Collection[str]) -> None:
    if not isinstance(value, str) or value not in valid:
        raise FxqError(f"Unknown {what} {value!r}. Valid: {', '.join(valid) or 'none'}.")


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:400].rstrip('.')}" if lines else type(error).__name__


def warn(message: str, category: type[Warning] = AccuracyWarning) -> None:
    """At the user's own line."""
    inside = (str(Path(__file__).parent), contextlib.__file__)
    frames = enumerate(traceback.walk_stack(inspect.currentframe()), 1)
    level = next((level for level, (frame, _) in frames if not frame.f_code.co_filename.startswith(inside)), 1)
    warnings.warn(message, category, stacklevel=level)
