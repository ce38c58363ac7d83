import numpy as np
import onnx
import pytest
import torch
import transformers

import fxq
from fxq.cli.main import main
from tests.support import SmallResNet, run, small_bert, sqnr

MODEL = "tests.support:SmallResNet"
PIXELS = np.random.default_rng(0).random((16, 3, 8, 8), dtype=np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", PIXELS)


def test_quantizes_saves_and_reports(capsys, path):
    flags = ["--save", "model.fxq", "--override", "head=float", "--scheme", "w6a8", "--dynamic-shapes", "image=0,2,3"]
    assert main(["quantize", MODEL, "--data", "x.npy", "-o", "model.onnx", *flags]) == 0

    printed, x = capsys.readouterr().out, torch.rand(2, 3, 11, 11)
    assert all(
        text in printed
        for text in ("Read 16 samples in x.npy", "int6", "Float (overridden): head", "SQNR", "MB", "Latency")
    )
    assert sqnr(fxq.load("model.fxq")(x), run(path, x)) > 40


def test_a_transformers_model_uses_its_own_tokenizer(tmp_path, path, capsys):
    small_bert().save_pretrained("bert")
    (tmp_path / "lines.txt").write_text("a b\nb a a b\n" * 8)
    command = ["quantize", "hf:bert", "--data", "lines.txt", "-o", "model.onnx", "--effort", "fast"]
    assert main(command) == 1 and "has no tokenizer" in capsys.readouterr().err

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained("bert")
    assert main(command) == 0
    assert [value.name for value in onnx.load(path).graph.input][:2] == ["input_ids", "attention_mask"]


@pytest.mark.exhaustive
def test_an_exported_program_and_parts_of_a_model(tmp_path):
    torch.export.save(torch.export.export(SmallResNet(), (torch.from_numpy(PIXELS[:8]),)), "model.pt2")
    assert main(["quantize", "model.pt2", "--data", "x.npy", "-o", "whole.onnx", "--effort", "fast"]) == 0
    assert main(["quantize", MODEL, "--data", "x.npy", "-o", "part.onnx", "--submodule", "block"]) == 0
    assert sorted(file.name for file in tmp_path.glob("*.onnx")) == ["part.block.onnx", "whole.onnx"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere.py:build", "--data", "x.npy"], "no file nowhere.py"),
        (["tests.support:SmallResnet", "--data", "x.npy"], "Did you mean 'SmallResNet'"),
        ([MODEL, "--data", "missing"], "no file or folder missing"),
        ([MODEL, "--data", "."], "no images"),
        ([MODEL, "--data", "pickled.npy"], "without pickle"),
        ([MODEL, "--data", "x.npy", "--save", "x.npy"], "overwrite"),
        ([MODEL, "--data", "x.npy", "--effort", "most"], "fast, balanced, best"),
    ],
)
def test_refusals_are_one_line(arguments, message, capsys, path):
    np.save("pickled.npy", np.array([{}]))
    assert main(["quantize", *arguments, "-o", "model.onnx"]) == 1
    assert message in capsys.readouterr().err and not path.exists()
