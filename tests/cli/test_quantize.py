import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
import transformers
from PIL import Image

import fxq
from fxq.cli.data import read_batches
from fxq.cli.main import main
from fxq.cli.models import Source
from tests.support import SmallResNet, run, small_bert, sqnr

MODEL = "tests.support:SmallResNet"
PIXELS = np.random.default_rng(0).random((16, 3, 8, 8), dtype=np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", PIXELS)


def read(path, **preprocessing):
    return list(read_batches(path, Source(None, **preprocessing), samples=99, batch_size=99, image_size=None))


def test_quantizes_saves_and_reports(capsys, path):
    flags = ["--save", "model.fxq", "--override", "head=float", "--scheme", "w6a8", "--dynamic-shapes", "image=0,2,3"]
    assert main(["quantize", MODEL, "--data", "x.npy", "-o", "model.onnx", *flags]) == 0

    printed, x = capsys.readouterr().out, torch.rand(2, 3, 11, 11)
    assert all(text in printed for text in ("int6", "Float (overridden): head", "SQNR", "MB", "Latency"))
    assert sqnr(fxq.load("model.fxq")(x), run(path, x)) > 40


def test_a_transformers_model_uses_its_own_tokenizer(tmp_path, path):
    small_bert().save_pretrained("bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained("bert")
    (tmp_path / "lines.txt").write_text("a b\nb a a b\n" * 8)

    assert main(["quantize", "hf:bert", "--data", "lines.txt", "-o", "model.onnx", "--effort", "fast"]) == 0
    assert [value.name for value in onnx.load(path).graph.input][:2] == ["input_ids", "attention_mask"]


@pytest.mark.exhaustive
def test_an_exported_program_and_parts_of_a_model(tmp_path):
    torch.export.save(torch.export.export(SmallResNet(), (torch.from_numpy(PIXELS[:8]),)), "model.pt2")
    assert main(["quantize", "model.pt2", "--data", "x.npy", "-o", "whole.onnx", "--effort", "fast"]) == 0
    assert main(["quantize", MODEL, "--data", "x.npy", "-o", "part.onnx", "--submodule", "block"]) == 0
    assert sorted(file.name for file in tmp_path.glob("*.onnx")) == ["part.block.onnx", "whole.onnx"]


def test_a_folder_as_users_have_it(tmp_path):
    (nested := tmp_path / "photos" / "cats").mkdir(parents=True)
    for mode, name in (("L", "a.JPG"), ("RGBA", "b.png"), ("P", "c.gif"), ("CMYK", "d.jpeg")):
        Image.new("RGB", (8, 8), "white").convert(mode).save(nested / name)
    for stray in ("notes.txt", "._a.JPG", ".DS_Store"):
        (nested / stray).write_text("stray")

    [batch] = read(tmp_path / "photos")
    torch.testing.assert_close(batch, torch.ones(4, 3, 8, 8), atol=0.02, rtol=0)


@pytest.mark.parametrize("content", ["é one\ntwo", "\ufeffé one\r\n\r\n  \r\ntwo\r\n", "é one\rtwo\r"])
def test_text_as_users_save_it(content, tmp_path):
    (tmp_path / "lines.txt").write_bytes(content.encode())
    assert read(tmp_path / "lines.txt", from_texts=lambda texts, *_: texts.rows) == [("é one",), ("two",)]


def test_every_array_format_gives_the_same_batches(tmp_path):
    np.savez("x.npz", pixels=PIXELS, labels=np.arange(16))
    safetensors.numpy.save_file({"pixels": PIXELS}, "x.safetensors")
    for name in ("x.npy", "x.npz", "x.safetensors"):
        np.testing.assert_array_equal(read(tmp_path / name)[0][0], PIXELS)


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
