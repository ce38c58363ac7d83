"""`fxq quantize --device cuda`, from the data to a file that the other commands accept."""

import shlex

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import fxq
from fxq.capture import deferring
from fxq.cli.main import main
from tests.support import run, small_bert, sqnr, tiny_decoder

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(95))]
SOURCE = """
import torch
from torch import nn

def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1))

def build_on_gpu():
    return build().cuda()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    chance = np.random.default_rng(0)
    (tmp_path / "net.py").write_text(SOURCE)
    (tmp_path / "photos").mkdir()
    for index, shades in enumerate(chance.integers(256, size=(16, 8, 8), dtype=np.uint8)):
        Image.fromarray(shades).save(f"photos/{index}.png")
    (tmp_path / "lines.txt").write_text("\n".join(" ".join(chance.choice(WORDS[5:], 4 + n % 5)) for n in range(16)))


def command(line):
    return main(shlex.split(line))


def save_with_tokenizer(model):
    model.save_pretrained("model")
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    names = ["input_ids", "attention_mask"]
    transformers.BertTokenizer(vocab=vocabulary, model_input_names=names).save_pretrained("model")


def small_t5():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=100, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


@pytest.mark.parametrize("model", ["net.py:build --device cuda", "net.py:build_on_gpu"])
def test_the_file_is_that_of_the_cpu_and_passes_the_checks(model):
    assert command("quantize net.py:build --data photos -o cpu.onnx") == 0
    assert command(f"quantize {model} --data photos -o gpu.onnx --save gpu.fxq") == 0
    x = torch.rand(4, 1, 8, 8)
    assert sqnr(run("cpu.onnx", x), run("gpu.onnx", x)) > 30 and sqnr(fxq.load("gpu.fxq")(x), run("gpu.onnx", x)) > 40
    assert command("analyze gpu.fxq --data photos --min-sqnr 25") == 0
    assert command("verify gpu.fxq gpu.onnx --data photos --min-sqnr 25 --allow-slower") == 0


@pytest.mark.parametrize("flags", ["--submodule 0", "--pixels 0.5 0.25", "--size batch=1 --float-type float16"])
def test_the_flags_of_export(flags):
    assert command(f"quantize net.py:build --data photos -o m.onnx --device cuda --effort fast {flags}") == 0


@pytest.mark.parametrize(
    ("build", "is_large", "format"),
    [
        (small_bert, False, "qdq"),
        (small_t5, False, "standard"),
        (lambda: tiny_decoder("llama", vocab_size=1024), True, "qdq"),
    ],
)
def test_a_transformers_model_becomes_a_folder(build, is_large, format, monkeypatch):
    save_with_tokenizer(build())
    if is_large:
        monkeypatch.setattr(deferring, "_MOST_WEIGHTS_HELD", 0)
    flags = f"--scheme w8 --format {format} --device cuda"
    assert command(f"quantize hf:model --data lines.txt -o out/ --save m.fxq {flags}") == 0
    assert command("verify m.fxq out --data lines.txt --model hf:model --min-sqnr 20 --allow-slower") == 0
