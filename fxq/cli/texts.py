"""Reading text: a plain file, or the columns of a table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fxq._support.extras import require
from fxq.errors import FxqError, first_line, suggest

_MOST_BYTES = 1 << 30
_TABLES = {
    ".csv": "UTF-8, with commas and a header",
    ".tsv": "UTF-8, with tabs and a header",
    ".jsonl": "UTF-8, with one object a line",
    ".parquet": "Parquet",
}
_OTHER_TABLES = (".json", ".xlsx", ".xls", ".ods")
# Columns that data sets are known to hold their samples in.
_USUAL = (
    ("sentence1", "sentence2"), ("premise", "hypothesis"), ("question", "context"), ("question", "sentence"),
    ("question1", "question2"), ("query", "passage"), ("query", "document"), ("text", "text_pair"),
    ("messages",), ("text",), ("sentence",),
)  # fmt: skip
_NOT_SAMPLES = ("id", "idx", "index", "label", "labels", "score", "split", "url")


@dataclass(frozen=True)
class Texts:
    """Each row is a text, a pair of them, or a chat's messages. `whole` is all of a plain file, as it was typed."""

    rows: Sequence[tuple[Any, ...]]
    whole: str | None = None


def read_texts(path: Path, columns: Sequence[str]) -> Texts:
    if (suffix := path.suffix.lower()) in _OTHER_TABLES:
        raise FxqError(
            f"{path} has columns or fields, in a form that fxq does not read. Save it as one of {', '.join(_TABLES)}."
        )
    if path.stat().st_size > _MOST_BYTES:
        raise FxqError(f"{path} is over 1 GiB. A few hundred typical samples are enough.")
    if suffix in _TABLES:
        return Texts(_rows(path, _table(path), columns))
    if columns:
        raise FxqError(f"{path} is read as plain text, which has no columns. Leave out --column.")
    text = _text(path)
    if not (lines := [(stripped,) for line in text.split("\n") if (stripped := line.strip())]):
        raise FxqError(f"{path} holds no text. Write one sample on each line.")
    return Texts(lines, text)


def _text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise FxqError(f"Cannot read {path} as UTF-8 text: {first_line(error)}. Save it as UTF-8.") from error
    if "\0" in text:
        raise FxqError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text


def _table(path: Path) -> Any:
    arrow, suffix = require("pyarrow", "transformers"), path.suffix.lower()
    try:
        content = path.read_bytes() if suffix == ".parquet" else _text(path).encode()
        return _parsed(arrow.BufferReader(content), suffix)
    except (arrow.ArrowException, OSError) as error:
        raise FxqError(f"Cannot read {path}: {first_line(error)}. Save it as {_TABLES[suffix]}.") from error


def _parsed(file: Any, suffix: str) -> Any:
    csv, json, parquet = (require(f"pyarrow.{name}", "transformers") for name in ("csv", "json", "parquet"))
    if suffix == ".parquet":
        return parquet.read_table(file)
    if suffix == ".jsonl":
        return json.read_json(file, json.ReadOptions(block_size=_MOST_BYTES))
    # TSV has no quoting, and text does start with quotation marks.
    dialect = {"delimiter": "\t", "quote_char": False} if suffix == ".tsv" else {"newlines_in_values": True}
    options = csv.ParseOptions(**dialect, invalid_row_handler=lambda row: "error" if row.text.strip() else "skip")
    return csv.read_csv(file, csv.ReadOptions(use_threads=False), options)


def _rows(path: Path, table: Any, asked: Sequence[str]) -> list[tuple[Any, ...]]:
    names = [name.strip().lower() for name in table.column_names]
    for name in asked:
        if name.strip().lower() not in names:
            raise FxqError(f"{path} has no column {name!r}. {suggest(name, table.column_names)}")
    if len(asked) > 2:
        raise FxqError("A sample is one text or a pair. Give --column once or twice.")
    usable = [name for name, column in zip(names, table.columns, strict=True) if _holds_samples(column.type)]
    chosen = [name.strip().lower() for name in asked] or _guess(usable)
    if not chosen or not set(chosen) <= set(usable) or any(names.count(name) > 1 for name in chosen):
        listed = ", ".join(repr(name[:40]) for name in table.column_names[:20])
        raise FxqError(
            f"Cannot tell which column of {path} holds the text. Its first row names {listed}. Name one "
            "with --column, or two for pairs. If that row is a sample, add a header."
        )
    rows = zip(*(table.column(names.index(name)).to_pylist() for name in chosen), strict=True)
    cleaned = (tuple(own.strip() if isinstance(own, str) else own for own in row) for row in rows)
    if not (found := [row for row in cleaned if all(row)]):
        raise FxqError(f"{path} holds no text in {' and '.join(map(repr, chosen))}. Write one sample in each row.")
    return found


def _holds_samples(kind: Any) -> bool:
    """Text, or lists of messages."""
    fields = {field.name for field in getattr(getattr(kind, "value_type", None), "fields", ())}
    return str(kind) in ("string", "large_string", "string_view") or {"role", "content"} <= fields


def _guess(usable: Sequence[str]) -> Sequence[str]:
    candidates = [name for name in usable if name not in _NOT_SAMPLES and not name.endswith("_id")]
    if len(candidates) == 1 and not set(candidates[0]) & set(",;\t|"):  # or else the delimiter is another
        return candidates
    fitting = [own for own in _USUAL if set(own) <= set(usable)]
    return fitting[0] if fitting and all(set(own) <= set(fitting[0]) for own in fitting) else ()


def windows(text: str, count: int, characters: int) -> list[str]:
    """At most `count` stretches, spread evenly over `text`. Each is twice as long as is wanted, if there is enough."""
    count = min(count, max(4, math.ceil(len(text) / characters)))
    step = math.ceil(len(text) / count)
    return [
        own for start in range(0, len(text), step) if (own := text[start : start + min(step, 2 * characters)]).strip()
    ]
