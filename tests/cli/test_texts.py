import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile

import fxq
from fxq.cli.audio import audio_files, read_audio
from fxq.cli.texts import read_texts, windows

ROWS = [('"Café", he said', "one"), ("two", "thrée")]
CSV = 'id,sentence1,sentence2,score\n1,"""Café"", he said",one,0.5\n2,two,thrée,1\n'
FILES = {
    "plain.csv": CSV.encode(),
    "EXCEL.CSV": (CSV.replace("sentence1", " Sentence1") + ",,,\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "plain.tsv": "\n".join(map("\t".join, [("query", "passage"), *ROWS])).encode(),
    "plain.jsonl": "\n\n".join(
        json.dumps({"premise": one, "hypothesis": other, "label": "yes"}) for one, other in ROWS
    ).encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_tables_give_their_pairs(name, tmp_path):
    (path := tmp_path / name).write_bytes(FILES[name])
    assert read_texts(path, []).rows == ROWS


def test_columns_by_name_and_chats(tmp_path):
    chat = [{"role": "user", "content": "Hello"}]
    pyarrow.parquet.write_table(
        pyarrow.table({"source": ["web"], "topic": ["x"], "messages": [chat]}), path := tmp_path / "a.parquet"
    )
    assert read_texts(path, []).rows == [(chat,)] and read_texts(path, ["topic", "source"]).rows == [("x", "web")]


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        (b"title,body\na,b\n", [], "names 'title', 'body'.*--column"),
        (b"text;label\na;1\n", [], "names 'text;label'"),
        (b"title,body\na,b\n", ["bdy"], "Did you mean 'body'"),
        (b"text,n\na,1\n", ["n"], "which column"),
        (b"text,text\na,b\n", [], "which column"),
        (CSV.encode("utf-16"), [], "UTF-8"),
        (CSV.encode("cp1252"), [], "UTF-8"),
        (b"", [], "header"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_cause(content, columns, message, tmp_path):
    (path := tmp_path / "data.csv").write_bytes(content)
    with pytest.raises(fxq.FxqError, match=message):
        read_texts(path, columns)


def test_windows_spread_over_a_long_text():
    text = "".join(f"{number:05}" for number in range(10_000))
    assert [own[:5] for own in windows(text, 5, 100)] == ["00000", "02000", "04000", "06000", "08000"]
    assert "".join(windows("a short text", 5, 100)) == "a short text"


def test_sound_comes_as_one_channel_at_the_models_rate(tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate) / 2

    soundfile.write(tmp_path / "a.WAV", np.stack([tone(44100)] * 2, 1), 44100)
    (tmp_path / "._a.wav").write_bytes(b"hidden")
    [file] = audio_files(tmp_path)
    assert np.abs(read_audio(file, 16000) - tone(16000))[100:-100].max() < 2e-3
