"""Reading text: plain files, or the columns of tables."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fxq.cli.columns import Columns, Sample
from fxq.cli.folders import Kind, files_of
from fxq.cli.reading import counted, named
from fxq.cli.tables import MOST_BYTES, READERS, read_text
from fxq.errors import FxqError

_PLAIN = {".txt", ".text", ".md", ".rst"}
_UNREADABLE = {
    ".arrow", ".bz2", ".doc", ".docx", ".feather", ".gz", ".ods", ".pdf", ".xls", ".xlsx", ".xz", ".zip", ".zst",
}  # fmt: skip
_ABOUT_THE_DATA = re.compile(r"readme|licen[cs]e|dataset_infos?|dataset_dict|state", re.IGNORECASE)
_FORMATS = f"plain .txt, {', '.join(READERS)}"
_MOST_LINES_INSPECTED = 100

TEXTS = Kind(
    "text file",
    lambda file: file.suffix.lower() in {*_PLAIN, *READERS} and not _ABOUT_THE_DATA.fullmatch(file.stem),
    _UNREADABLE,
    _FORMATS,
)


@dataclass(frozen=True)
class Texts:
    """Samples of one kind: texts, pairs of them, or chats.

    Attributes:
        place: where they lie, in words.
        whole: all of plain files, as it was typed.
    """

    samples: Sequence[Sample]
    place: str
    passed_over: Sequence[str] = ()
    whole: str | None = None


def read_texts(path: Path, columns: Sequence[str], *, for_chat: bool = False) -> Texts:
    """Of a file, or of a folder's files as if they were one. `for_chat` is whether the model has a chat template."""
    if path.is_dir():
        files, passed_over = files_of(TEXTS, path)
        place = f"{counted(len(files), 'file')} in {path}"
    elif path.suffix.lower() in _UNREADABLE:
        raise FxqError(f"fxq does not read {path.suffix} files, as {path} is. Unpack it, or save it as {_FORMATS}.")
    else:
        files, passed_over, place = [path], [], str(path)
    if sum(file.stat().st_size for file in files) > MOST_BYTES:
        raise FxqError(f"{path} is over 1 GiB. A few hundred typical samples are enough.")
    tables = [file for file in files if file.suffix.lower() in READERS]
    if tables == files:
        return _from_tables(path, files, columns, for_chat, place, passed_over)
    if tables:
        plain = next(file for file in files if file not in tables)
        raise FxqError(f"{path} holds both tables and plain text: {tables[0]} and {plain}. Give one kind, or one file.")
    if columns:
        raise FxqError(f"{path} is read as plain text, which has no columns. Leave out --column.")
    text = "\n".join(map(read_text, files))
    if not (lines := [stripped for line in text.split("\n") if (stripped := line.strip())]):
        raise FxqError(f"{path} holds no text. Write one sample on each line.")
    _check_is_plain(path, lines[:_MOST_LINES_INSPECTED])
    return Texts([(line,) for line in lines], place, passed_over, text)


def _from_tables(
    path: Path, files: Sequence[Path], asked: Sequence[str], for_chat: bool, place: str, passed_over: Sequence[str]
) -> Texts:
    if not (rows := [row for file in files for row in READERS[file.suffix.lower()](file)]):
        raise FxqError(f"{path} has no rows. Write one sample in each.")
    columns = Columns(path, rows)
    if asked:
        names, is_chat = columns.asked(asked), for_chat and len(asked) == 2
    else:
        names, is_chat = columns.guessed(for_chat=for_chat)
    samples, chosen = columns.samples(names, is_chat=is_chat), named("column", names)
    if not samples or (not asked and 2 * len(samples) <= len(rows)):
        raise FxqError(
            f"Only {len(samples)} of the {len(rows)} rows of {path} have text in {chosen}. Give all rows the same "
            "columns, or name those to read with --column."
        )
    left = [named("column", others)] if (others := [name for name in columns.names if name not in names]) else []
    left += [f"{counted(empty, 'row')} without text"] if (empty := len(rows) - len(samples)) else []
    return Texts(samples, f"{chosen} of {place}", [*left, *passed_over])


def _check_is_plain(path: Path, lines: Sequence[str]) -> None:
    """A table under another suffix would be read with its syntax and its labels."""
    with suppress(ValueError, RecursionError):
        if all(isinstance(json.loads(line), dict) for line in lines):
            raise FxqError(f"Each line of {path} is a JSON object. End its name in .jsonl, so that it is read as such.")
    if len(lines) > 1 and len(tabs := {line.count("\t") for line in lines}) == 1 and 0 not in tabs:
        raise FxqError(f"Tabs divide {path} into columns. End its name in .tsv, and start it with a header.")
