"""Reading a table's file into rows."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fxq._support.extras import require
from fxq.errors import FxqError, first_line

Row = dict[str, Any]

MOST_BYTES = 1 << 30
_DELIMITERS = ",;\t|"
_NOT_SPACE = re.compile(r"\S")


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise FxqError(f"Cannot read {path} as UTF-8 text: {first_line(error)}. Save it as UTF-8.") from error
    if "\0" in text:
        raise FxqError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text


def _from_json(path: Path) -> list[Row]:
    """One list of rows, or one row after another. The suffix does not tell: `datasets` writes lines to .json."""
    try:
        values = list(_json_values(read_text(path)))
    except (ValueError, RecursionError) as error:
        raise FxqError(f"Cannot read {path}: {first_line(error)}. Save it as JSON, with one object a line.") from error
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    return [
        value if isinstance(value, dict) else {"messages" if isinstance(value, list) else "text": value}
        for value in values
    ]


def _json_values(text: str) -> Iterator[Any]:
    decoder, end = json.JSONDecoder(), 0
    while start := _NOT_SPACE.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        yield value


def _from_parquet(path: Path) -> list[Row]:
    arrow, parquet = (require(name, "transformers") for name in ("pyarrow", "pyarrow.parquet"))
    try:
        with path.open("rb") as file:
            table = parquet.ParquetFile(file).read()
        # As Python's objects, tokens and embeddings would take many times their size.
        columns = [column if "string" in str(column.type) else arrow.nulls(len(table)) for column in table.columns]
        return arrow.table(columns, table.column_names).to_pylist()
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise FxqError(f"Cannot read {path}: {first_line(error)}. Save it as Parquet.") from error


def _from_csv(path: Path) -> list[Row]:
    """Where the comma is the decimal mark, spreadsheets put semicolons between cells. Excel may name its choice."""
    text = read_text(path)
    if declared := re.match(r"sep=(.)\n", text):
        return _named(path, _cells(path, "\n" + text[declared.end() :], delimiter=declared[1]))
    return _named(path, _cells(path, text, delimiter=max(_DELIMITERS, key=_header(text).count)))


def _from_tsv(path: Path) -> list[Row]:
    """Python and spreadsheets quote cells. Others write each as it is, and a text may start with a quotation mark."""
    text, readings, errors = read_text(path), list[list[list[str]]](), list[FxqError]()
    if "\t" not in _header(text) and set(_header(text)) & set(_DELIMITERS):
        return _from_csv(path)
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE):
        try:
            readings.append(_cells(path, text, delimiter="\t", quoting=quoting))
        except FxqError as error:
            errors.append(error)
    if not readings:
        raise errors[-1]
    if len(readings[0]) != len(readings[-1]):
        raise FxqError(
            f"Cannot tell whether the quotation marks in {path} join lines into one cell, or are part of the text. "
            "Save it as .csv or .jsonl."
        )
    return _named(path, readings[0])


def _header(text: str) -> str:
    """Less what is quoted."""
    return re.sub(r'"[^"]*"', "", text.lstrip("\n ").partition("\n")[0])


def _cells(path: Path, text: str, **dialect: Any) -> list[list[str]]:
    """Of each row that holds anything. All have as many as the first."""
    reader, rows = csv.reader(io.StringIO(text), strict=True, **dialect), list[list[str]]()
    limit = csv.field_size_limit(MOST_BYTES)
    try:
        for row in reader:
            if not any(map(str.strip, row)):
                continue
            width = len(rows[0] if rows else row)
            if len(row) < width or any(map(str.strip, row[width:])):
                raise csv.Error(f"the first row has {width} cells, and this one {len(row)}")
            rows.append(row[:width])
    except csv.Error as error:
        raise FxqError(
            f"Cannot read line {reader.line_num} of {path}: {error}. Start with the header, and put quotation marks "
            f"around a cell that holds {dialect['delimiter']!r}, a line break or a quotation mark, which is doubled."
        ) from error
    finally:
        csv.field_size_limit(limit)
    return rows


def _named(path: Path, cells: list[list[str]]) -> list[Row]:
    if not cells:
        raise FxqError(f"{path} is empty. Write a header, and then one sample in each row.")
    counts = Counter(name.strip().lower() for name in cells[0])
    names = [
        name if name and counts[name.lower()] == 1 else f"{name or 'column'} {index}"
        for index, name in enumerate(map(str.strip, cells[0]), 1)
    ]
    return [dict(zip(names, row, strict=True)) for row in cells[1:]]


READERS: dict[str, Callable[[Path], list[Row]]] = {
    ".csv": _from_csv,
    ".tsv": _from_tsv,
    ".json": _from_json,
    ".jsonl": _from_json,
    ".ndjson": _from_json,
    ".parquet": _from_parquet,
}
