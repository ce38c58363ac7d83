"""Block types, sizes, and the check of a file."""

import gguf
import pytest
import torch
import transformers

import fxq
from fxq.backends.gguf import blocks, writer
from fxq.backends.gguf.reference import ReferenceSession
from fxq.capture import deferring
from fxq.cli import checkpoints
from fxq.cli.main import main
from fxq.numerics.quantizers import WeightQuantizer
from tests.backends.gguf.support import HAS_LLAMA_CPP, TEXT, byte_level, decoder, text_batches, usual_tokenizer
from tests.support import sqnr

pytestmark = pytest.mark.filterwarnings("ignore::fxq.AccuracyWarning")
SLOW = pytest.mark.exhaustive


def published(folder, **settings):
    model = decoder(**settings)
    model.model.layers[0].mlp.down_proj.weight.data *= 8
    for part in (model, usual_tokenizer()):
        part.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def types_in(path):
    return {tensor.name.removesuffix(".weight"): tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def in_file(path, ids):
    return ReferenceSession(path)([ids])[0]


@pytest.mark.parametrize(("name", "format"), blocks.BLOCK_TYPES.items())
def test_the_gguf_package_decodes_blocks_to_the_simulated_weights(name, format):
    weight, quantizer = torch.randn(6, 96), WeightQuantizer(format, (6, 96), 0)
    quantizer.set_range(*quantizer.grouped(weight).aminmax(dim=1))
    packed = blocks.pack(format, quantizer.codes(weight), quantizer.scale, quantizer.zero_point)
    decoded = torch.tensor(gguf.dequantize(packed.numpy(), gguf.GGMLQuantizationType[name]))
    assert packed.shape == (6, 3 * blocks.block_bytes(format))
    assert decoded.equal(quantizer(weight)) if format.symmetric else sqnr(quantizer(weight), decoded) > 60


def test_a_size_buys_wider_types_and_a_wrong_file_does_not_appear(tmp_path, monkeypatch):
    model, path = published(tmp_path, tie_word_embeddings=True), tmp_path / "model.gguf"
    quantized = fxq.quantize(model, text_batches(), target="llama.cpp", scheme="w4", max_size=0.068)
    quantized.export(path)
    types = types_in(path)
    assert 0.066e6 < path.stat().st_size <= 0.068e6 and "output" not in types
    assert {"IQ4_NL", "Q5_0", "Q8_0"} <= set(types.values()) and types["blk.0.ffn_down"] != "IQ4_NL"
    report = fxq.verify(quantized, path, text_batches(), samples=1)
    assert (report.runtime == "llama.cpp") == HAS_LLAMA_CPP and report.agreement > 30 and not report.first_divergence

    written, wordy = path.read_bytes(), byte_level(use_regex=True)
    wordy.chat_template = 5000 * " "
    with pytest.raises(fxq.FxqError, match="over max_size"):
        quantized.export(path, tokenizer=wordy)
    monkeypatch.setattr(writer.Decoder, "row_order", lambda self, name, rows: torch.arange(rows))
    with pytest.raises(fxq.FxqError, match="Nothing was written"):
        quantized.export(path)
    assert path.read_bytes() == written


@SLOW
def test_the_command_line_writes_each_type_by_its_name(tmp_path, capsys):
    published(tmp_path)
    (text := tmp_path / "text.txt").write_text(4 * TEXT, "utf-8")
    chosen = {"k_proj": "q4_1", "v_proj": "q5_0", "o_proj": "w4", "up_proj": "float"}
    overrides = [word for name, scheme in chosen.items() for word in ("--override", f"*.{name}={scheme}")]
    options = ["--target", "llama.cpp", "--scheme", "q4_0", *overrides, "-o", str(path := tmp_path / "model.gguf")]
    main(["quantize", f"hf:{tmp_path}", "--data", str(text), *options])
    types = types_in(path)
    layers = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")
    assert [types[f"blk.0.{name}"] for name in layers] == ["Q8_0", "Q4_1", "Q5_0", "IQ4_NL", "F16", "Q4_0"]
    assert "llama.cpp: logits" in capsys.readouterr().out


@SLOW
def test_an_override_of_a_tied_head_holds_for_its_table_too(tmp_path):
    model, options = published(tmp_path, tie_word_embeddings=True), {"target": "llama.cpp", "effort": "fast"}
    for scheme, kind in (("float", "F16"), ("w5", "Q5_0")):
        fxq.quantize(model, text_batches(), overrides={"lm_head": scheme}, **options).export(tmp_path / "m.gguf")
        assert types_in(tmp_path / "m.gguf")["token_embd"] == kind


@SLOW
def test_a_trained_model_exports_what_it_learned_and_so_does_a_saved_one(tmp_path):
    model, batches, path = published(tmp_path, attention_bias=True), text_batches(), tmp_path / "model.gguf"
    trainable, ids = fxq.prepare_qat(model, batches, target="llama.cpp", scheme="w4"), batches[0][:1]
    optimizer = torch.optim.Adam(trainable.parameters(), 3e-3)
    for _ in range(3):
        trainable(ids, labels=ids).loss.backward()
        optimizer.step()
    trainable.eval().export(path)
    assert sqnr(trainable(ids).logits, in_file(path, ids)) > 30 > 10 + sqnr(model(ids).logits, in_file(path, ids))
    trainable.save(tmp_path / "saved.fxq")
    fxq.load(tmp_path / "saved.fxq").export(tmp_path / "again.gguf")
    assert (tmp_path / "again.gguf").read_bytes() == path.read_bytes()


@SLOW
def test_weights_that_stay_in_their_files_give_the_same_model(tmp_path, monkeypatch):
    monkeypatch.setattr(deferring, "_SMALLEST_DEFERRED", 1000)
    published(tmp_path, tie_word_embeddings=True).bfloat16().save_pretrained(tmp_path / "large")
    held, deferred = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "large", dtype=dtype)
        for dtype in (torch.float32, "auto")
    )
    checkpoints.defer_weights(deferred, tmp_path / "large", torch.device("cpu"))
    for name, model in (("held", held), ("deferred", deferred)):
        quantized = fxq.quantize(model, text_batches(), target="llama.cpp", scheme="w4")
        with pytest.raises(fxq.FxqError, match="needs a tokenizer"):
            quantized.export(tmp_path / name)
        quantized.export(tmp_path / name, tokenizer=usual_tokenizer())
    assert sqnr(*(in_file(tmp_path / name, text_batches()[0][:1]) for name in ("held", "deferred"))) > 60
    sized = fxq.quantize(deferred, text_batches(), target="llama.cpp", scheme="w4", max_size=0.105)
    sized.export(tmp_path / "sized", tokenizer=usual_tokenizer())
    assert types_in(tmp_path / "sized")["blk.0.attn_v"] != "IQ4_NL" == types_in(tmp_path / "held")["blk.0.attn_v"]


@SLOW
@torch.no_grad()
def test_a_gemma_that_also_sees_images_gives_its_text_half(tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=decoder("gemma3_text").config, vision_config=vision | {"image_size": 32}, mm_tokens_per_image=4
    )
    model, ids = transformers.Gemma3ForConditionalGeneration(config).eval(), text_batches()[0][:1]
    fxq.quantize(model, text_batches(), target="llama.cpp").export(tmp_path / "m.gguf", tokenizer=usual_tokenizer())
    assert sqnr(model(ids).logits, in_file(tmp_path / "m.gguf", ids)) > 31
