import csv
import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile

import fxq
from fxq.cli.audio import SOUNDS, read_audio
from fxq.cli.folders import files_of
from fxq.cli.sampling import windows
from fxq.cli.texts import read_texts

ROWS = [('"Café", he said', "one"), ("two", "thrée")]
CSV = 'id,sentence1,sentence2,score\n1,"""Café"", he said",one,0.5\n2,two,thrée,1\n'
OBJECTS = [
    {"premise": first, "hypothesis": second, "year": year} for (first, second), year in zip(ROWS, (1, "?"), strict=True)
]


def lines(rows):
    return "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows)


def written(rows, **dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows(rows)
    return file.getvalue()


FILES = {
    "plain.csv": CSV,
    "EXCEL.CSV": "\ufeff" + (CSV.replace("sentence1", " Sentence1") + ",,,\n").replace("\n", "\r\n"),
    "semicolons.csv": written([("text", "text_pair"), *ROWS], delimiter=";"),
    "declared.csv": "sep=|\n" + written([("text", "text_pair"), *ROWS], delimiter="|"),
    "plain.tsv": "\n".join(map("\t".join, [("query", "passage"), *ROWS])),
    "quoted.tsv": written([("query", "passage"), *ROWS], delimiter="\t"),
    "commas.tsv": CSV,
    "plain.jsonl": lines(OBJECTS).replace("\n", "\n\n"),
    "plain.ndjson": lines(OBJECTS),
    "lines.json": lines(OBJECTS),
    "list.json": json.dumps(OBJECTS, indent=2),
}


def read(tmp_path, name, content, columns=()):
    (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_texts(path, columns)


@pytest.mark.parametrize("name", FILES)
def test_tables_give_their_pairs(name, tmp_path):
    assert read(tmp_path, name, FILES[name]).samples == ROWS


@pytest.mark.parametrize("content", ["é one\ntwo", "\ufeffé one\r\n\r\n  \r\ntwo\r\n", "é one\rtwo\r"])
def test_text_as_users_save_it(content, tmp_path):
    assert read(tmp_path, "lines.txt", content).samples == [("é one",), ("two",)]


@pytest.mark.parametrize(
    ("name", "content", "columns", "text"),
    [
        ("a.tsv", 'label\ttext\n1\t"two\nlines"\n', [], "two\nlines"),
        ("a.csv", "review\n" + "long " * 50_000, [], ("long " * 50_000).strip()),
        ("a.csv", "review,stars,date,file_path\nfine,4.5,2024-01-02T10:00Z,a/b\n", [], "fine"),
        ("a.jsonl", lines([{"content": "a\u2028whole story", "meta": {"set": "web"}}]), [], "a\u2028whole story"),
        ("a.jsonl", lines([{"translation": {"de": "eins", "en": "one"}}]), ["translation.en"], "one"),
        ("a.json", '["a story"]', [], "a story"),
        ("a.jsonl", r'{"text": "cut\ud83d"}', [], "cut"),
        ("a.csv", "text,note,note\none,a,b\n", [], "one"),
        ("a.csv", "sum,n\n1+2=3,3\n", ["sum"], "1+2=3"),
    ],
    ids=range(9),
)
def test_the_one_text_is_found(name, content, columns, text, tmp_path):
    assert read(tmp_path, name, content, columns).samples == [(text,)]


def test_what_is_passed_over_is_named(tmp_path):
    texts = read(tmp_path, "a.csv", "id,text,topic\n1,one,x\n2,,x\n3,three,y\n")
    assert texts.place == f"the column 'text' of {tmp_path / 'a.csv'}"
    assert texts.passed_over == ["the columns 'id', 'topic'", "1 row without text"]


def test_a_folder_is_read_as_one_file(tmp_path):
    for index, (text, _) in enumerate(ROWS):
        (tmp_path / "plain" / str(index)).mkdir(parents=True)
        (tmp_path / "plain" / str(index) / "review.txt").write_text(text, encoding="utf-8")
        pyarrow.parquet.write_table(pyarrow.table({"text": [text], "ids": [[1]]}), tmp_path / f"{index}.parquet")
    (tmp_path / "README.md").write_text("About these reviews")
    expected = [(text,) for text, _ in ROWS]
    assert read_texts(tmp_path / "plain", []).samples == expected
    with pytest.raises(fxq.FxqError, match="both tables and plain text"):
        read_texts(tmp_path, [])
    (tmp_path / "plain").rename(tmp_path / ".hidden")
    assert read_texts(tmp_path, []).samples == expected


@pytest.mark.parametrize(
    ("name", "content", "columns", "message"),
    [
        ("a.csv", "title,body\na,b\n", [], "names 'title', 'body'.*--column"),
        ("a.csv", "title,body\na,b\n", ["bdy"], "Did you mean 'body'"),
        ("a.csv", "text,n\na,1\n", ["n"], "which column"),
        ("a.csv", "text,text\na,b\n", [], "which column"),
        ("a.csv", 'text\n"never closed\nanother\n', [], "line 3"),
        ("a.csv", "text\none\nwell, two\n", [], "line 3"),
        ("a.csv", CSV.encode("utf-16"), [], "UTF-8"),
        ("a.csv", CSV.encode("cp1252"), [], "UTF-8"),
        ("a.csv", "", [], "header"),
        ("a.csv", "Reviews,\nreview,stars\nfine,4\ndull,1\n", [], "no title"),
        ("a.tsv", "a fine film\t1\na dull one\t0\n", [], "header"),
        ("a.tsv", 'text\tlabel\n"Stop\t1\nhe said"\t0\n', [], "join lines"),
        ("a.jsonl", lines({"ids": [1, 2], "source": source} for source in ["wiki", "news"] * 2), [], "which column"),
        ("a.jsonl", lines([{"dialog": ["Good morning", "Hello"], "topic": "work"}]), [], "which column"),
        ("a.jsonl", lines([{"text": "a"}, {"body": "b"}, {"body": "c"}]), [], "Only 1 of the 3 rows"),
        ("a.jsonl", lines([{"text": "a"}, {"text": "b"}, {"text": ["c"]}]), [], r"holds \['c'\]"),
        ("a.jsonl", '{"text": "a"}\n{"text": }\n', [], "line 2"),
        ("a.json", json.dumps({"version": "first", "data": OBJECTS}), [], "which column"),
        ("a.parquet", "text", [], "Save it as Parquet"),
        ("a.jsonl.gz", b"\x1f\x8b", [], "Unpack it"),
        ("a.txt", lines(OBJECTS), [], r"\.jsonl"),
        ("a.txt", FILES["quoted.tsv"], [], r"\.tsv"),
    ],
    ids=range(22),
)
def test_what_is_ambiguous_is_refused_with_its_cause(name, content, columns, message, tmp_path):
    with pytest.raises(fxq.FxqError, match=message):
        read(tmp_path, name, content, columns)


def test_windows_spread_over_a_long_text():
    text = "".join(f"{number:05}" for number in range(10_000))
    assert [window[:5] for window in windows(text, 5, 100)] == ["00000", "02000", "04000", "06000", "08000"]
    assert "".join(windows("a short text", 5, 100)) == "a short text"


def test_sound_comes_as_one_channel_at_the_models_rate(tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate) / 2

    soundfile.write(tmp_path / "a.WAV", np.stack([tone(44100)] * 2, 1), 44100)
    (tmp_path / "._a.wav").write_bytes(b"hidden")
    [file], _ = files_of(SOUNDS, tmp_path)
    assert np.abs(read_audio(file, 16000) - tone(16000))[100:-100].max() < 2e-3
    (tmp_path / "memo.m4a").write_bytes(b"ftypM4A")
    with pytest.raises(fxq.FxqError, match=r"can read 1 sound in .*, but not 1 \.m4a file"):
        files_of(SOUNDS, tmp_path)
