"""Finding the files of one kind in a folder of data."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from fxq.cli.reading import counted
from fxq.errors import FxqError, some

_SYSTEM_FOLDERS = {"__MACOSX", "lost+found", "$RECYCLE.BIN", "System Volume Information"}
_MOST_UNREADABLE_SHARE = 0.1


@dataclass(frozen=True)
class Kind:
    """`unreadable` are the suffixes of files that hold such data, but that no library here reads."""

    noun: str
    is_readable: Callable[[Path], bool]
    unreadable: Collection[str]
    usual_formats: str


def all_files(folder: Path) -> list[Path]:
    """In subfolders and linked folders too, each of them once. Hidden ones are left out."""
    # A link to a folder above is a loop too, and would bring in the neighbours of the data.
    seen, files = {*folder.resolve().parents}, list[Path]()
    for root, subfolders, names in os.walk(folder, onerror=_refuse, followlinks=True):
        if (real := Path(root).resolve()) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and name not in _SYSTEM_FOLDERS)
        files += (Path(root, name) for name in names if not name.startswith("."))
    return sorted(files)


def files_of(kind: Kind, folder: Path) -> tuple[list[Path], list[str]]:
    """Those that can be read, and words for the others. A few of the kind may be lost so, but no large part."""
    readable, others = list[Path](), list[Path]()
    try:
        for file in all_files(folder):
            (readable if file.is_file() and kind.is_readable(file) else others).append(file)
    except OSError as error:
        _refuse(error)
    stems = {file.with_suffix("") for file in readable}  # a camera saves RAW beside JPEG
    lost = [
        file
        for file in others
        if not file.exists() or (file.suffix.lower() in kind.unreadable and file.with_suffix("") not in stems)
    ]
    if len(lost) > _MOST_UNREADABLE_SHARE * (len(readable) + len(lost)):
        raise FxqError(
            f"fxq can read {counted(len(readable), kind.noun)} in {folder}, but not {some(_by_suffix(lost))}, such as "
            f"{lost[0]}. Save those as {kind.usual_formats}, or move them away."
        )
    if not readable:
        held = f", only {some(_by_suffix(others))}" if others else ""
        raise FxqError(
            f"There are no {kind.noun}s in {folder}{held}. Give a folder of {kind.usual_formats}, or a file."
        )
    return readable, _by_suffix(others)


def _by_suffix(files: Sequence[Path]) -> list[str]:
    def name(file: Path) -> str:
        return f"{file.suffix.lower() or 'other'} file" if file.exists() else "broken link"

    return [counted(count, noun) for noun, count in Counter(map(name, files)).most_common()]


def _refuse(error: OSError) -> None:
    raise FxqError(f"Cannot read {error.filename}: {error.strerror}. Make it readable, or move it away.") from error
