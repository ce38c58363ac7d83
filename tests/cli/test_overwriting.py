"""No output replaces an input, or a file that is not named like an output."""

import shlex
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from fxq.cli.main import main
from tests.support import small_bert

SOURCE = """
import pathlib, safetensors.torch, torch

def build():
    model = torch.nn.Conv2d(3, 4, 1)
    model.load_state_dict(torch.load("weights.pt") | safetensors.torch.load_file("bias.safetensors"))
    return model

def score(model):
    return len(pathlib.Path("answers.txt").read_text())
"""
NET = "quantize net.py:build --effort fast --data"
BERT = "quantize hf:bert --effort fast --data ids.npz"


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("overwriting"))
        Path("net.py").write_text(SOURCE)
        for name in ("answers.txt", "lines.table", "lines.onnx.data", "lines.0.onnx", "labels.bin"):
            Path(name).write_text("a line\n")
        torch.save({"weight": torch.randn(4, 3, 1, 1)}, "weights.pt")
        safetensors.torch.save_file({"bias": torch.ones(4)}, "bias.safetensors")
        Path("weights.bin").write_bytes(Path("weights.pt").read_bytes())
        Path("weights.onnx").symlink_to("weights.pt")
        Path("photos").mkdir()
        Image.fromarray(np.arange(192, dtype=np.uint8).reshape(8, 8, 3)).save("photos/a.png")
        Path("link.onnx").symlink_to("photos/a.png")
        small_bert().save_pretrained("bert")
        Path("bert/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nline\n")
        np.savez("ids.npz", input_ids=np.arange(48).reshape(8, 6))
        assert command(f"{NET} photos -o net.onnx --save saved.json") == 0
        yield


def command(line):
    return main(shlex.split(line))


def contents():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file() and file.suffix != ".pyc"}


@pytest.mark.parametrize(
    "line",
    [
        f"{BERT} -o m.onnx --save bert/model.safetensors",
        f"{BERT} -o bert/config.json",
        f"{BERT} -o bert/vocab.txt",
        "quantize hf:bert --data lines.table -o lines.onnx --target ncnn",
        "quantize hf:bert --data lines.onnx.data -o lines.onnx",
        "quantize hf:bert --data lines.0.onnx -o lines.onnx --submodule 0",
        f"{NET} photos -o photos/a.png",
        f"{NET} photos -o link.onnx",
        f"{NET} photos -o net.py",
        f"{NET} photos -o m.onnx --save weights.pt",
        f"{NET} photos -o weights.onnx",
        f"{NET} photos -o m.onnx --save weights.bin",
        f"{NET} photos -o labels.onnx --target ncnn",
        f"{NET} photos -o m.onnx --save bias.safetensors",
        f"{NET} photos -o answers.txt --metric net.py:score --max-drop 1",
        f"{NET} photos -o m.onnx --save m.encodings --format encodings",
        "analyze saved.json --data photos -o saved.json",
        "analyze saved.json --data ids.npz --model hf:bert -o bert/config.json",
    ],
)
def test_it_is_refused_and_nothing_changes(line, capsys):
    before = contents()
    assert command(line) == 1
    assert "would overwrite" in capsys.readouterr().err and contents() == before


@pytest.mark.exhaustive
def test_earlier_outputs_in_those_folders_are_replaced():
    for earlier in (outputs := [Path("bert/model.onnx"), Path("photos/model.onnx")]):
        earlier.write_bytes(b"")
    Path("bert/int8.fxq").write_bytes(Path("saved.json").read_bytes())
    assert command(f"{BERT} -o bert/model.onnx --save bert/int8.fxq") == 0
    assert command(f"{NET} photos -o photos/model.onnx") == 0
    assert all(output.stat().st_size for output in outputs)
    assert [command("analyze bert/int8.fxq --data ids.npz -o report.json") for _ in range(2)] == [0, 0]
