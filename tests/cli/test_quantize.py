import numpy as np
import onnx
import pytest
import torch
import transformers

import fxq
from fxq.cli.main import main
from tests.support import SmallResNet, run, small_bert, sqnr

MODEL = "tests.support:SmallResNet"
BERT = ["quantize", "hf:bert", "--data", "lines.txt", "--effort", "fast"]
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


def save_bert(tmp_path):
    small_bert().save_pretrained("bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained("bert")
    (tmp_path / "lines.txt").write_text("a b\nb a a b\n" * 8)


@pytest.mark.parametrize("output", ["new/", pytest.param(".", marks=pytest.mark.exhaustive)])
@pytest.mark.sampled(2)
def test_a_transformers_model_becomes_a_folder_that_also_holds_the_saved_file(output, tmp_path):
    save_bert(tmp_path)
    folder, mine = tmp_path / output, {file: file.read_bytes() for file in tmp_path.rglob("*.*")}

    assert main([*BERT, "-o", output, "--save", f"{output}/m.fxq"]) == 0
    assert [value.name for value in onnx.load(folder / "model.onnx").graph.input][:2] == ["input_ids", "attention_mask"]
    assert (folder / "tokenizer.json").read_bytes() == mine[tmp_path / "bert" / "tokenizer.json"]
    assert fxq.load(folder / "m.fxq").sqnr > 20 and all(file.read_bytes() == old for file, old in mine.items())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o bert", "config.json that fxq did not write"),
        ("-o .", "would overwrite your model.onnx"),
        ("-o new/ --save new/model.onnx", "End its name in .fxq"),
        ("-o new/ --save new", "overwrite another"),
        ("-o new/ --save new/m.fxq --column text", "no columns"),
    ],
)
def test_a_folder_is_refused_before_the_work_and_nothing_is_written(flags, message, tmp_path, capsys):
    save_bert(tmp_path)
    (tmp_path / "model.onnx").write_text("mine")
    before = set(tmp_path.rglob("*"))
    assert main([*BERT, *flags.split()]) == 1
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out and set(tmp_path.rglob("*")) == before


def test_text_is_refused_for_a_model_that_was_saved_without_its_tokenizer(tmp_path, capsys):
    small_bert().save_pretrained("bert")
    (tmp_path / "lines.txt").write_text("a b")
    assert main([*BERT, "-o", "model.onnx"]) == 1 and "has no tokenizer" in capsys.readouterr().err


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
