"""Folders with an encoder, against the float model."""

import pytest
import torch
import transformers

import fxq
from fxq.generative.stepping import SECOND_HALF, Stepper
from tests.support import run, small_bert, sqnr, tokens

pytestmark = pytest.mark.filterwarnings("ignore:The folder has no tokenizer")


def t5():
    """As in flan-t5-small, the heads together are not as wide as the model."""
    config = transformers.T5Config(
        vocab_size=100, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=3, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config), lambda: tokens(9)


def whisper():
    sizes = {
        f"{half}_{name}": size
        for half in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 64))
    }
    special = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    config = transformers.WhisperConfig(
        vocab_size=100, d_model=32, num_mel_bins=8, max_source_positions=10, init_std=0.1, **sizes, **special
    )
    return transformers.WhisperForConditionalGeneration(config), lambda: {"input_features": torch.randn(4, 8, 20)}


@pytest.mark.parametrize(
    ("build", "scheme"),
    [
        (whisper, "w8a8"),
        pytest.param(t5, "w8", marks=pytest.mark.exhaustive),
        pytest.param(t5, "w8a8", marks=pytest.mark.exhaustive),
    ],
)
def test_the_encoder_runs_once_and_both_caches_are_kept(build, scheme, tmp_path):
    model, source = build()
    batches = [source() | {"decoder_input_ids": torch.randint(100, (4, 7))} for _ in range(4)]
    fxq.quantize(model.eval(), batches, scheme=scheme).export(tmp_path)

    sample = {name: own[:1] for name, own in batches[0].items()}
    assert sqnr(model(**sample).logits[0, 1:], torch.stack(list(Stepper(tmp_path).logits(sample, 2)))) > 25


@pytest.mark.exhaustive
def test_the_first_step_takes_the_empty_past_that_optimum_guesses(tmp_path):
    model, source = t5()
    batch = source() | {"decoder_input_ids": torch.randint(100, (4, 7))}
    fxq.quantize(model.eval(), [batch], scheme="w8", effort="fast").export(tmp_path, format="standard")

    states = model.get_encoder()(batch["input_ids"], batch["attention_mask"])[0]
    given = {"input_ids": batch["decoder_input_ids"], "encoder_hidden_states": states.detach()}
    given["encoder_attention_mask"] = batch["attention_mask"]
    given |= {f"past_{index}": torch.zeros(4, 3, 0, 32 // 3) for index in range(4)}
    logits, keys, *_ = run(tmp_path / SECOND_HALF, given | {"use_cache_branch": torch.tensor([False])})
    assert sqnr(model(**batch).logits, logits) > 25 and keys.shape == (4, 3, 7, 8)


def test_an_encoder_goes_with_its_tokenizer_and_pooling(tmp_path):
    small_bert().save_pretrained(source := tmp_path / "float")
    (source / "1_Pooling").mkdir()
    for name in ("tokenizer.json", "modules.json", "1_Pooling/config.json"):
        (source / name).write_text(name)
    model, batch = transformers.AutoModel.from_pretrained(source), tokens(9)
    fxq.quantize(model, [batch], scheme="w8", effort="fast").export(f"{tmp_path}/out/")

    assert sqnr(model(**batch)[0], run(tmp_path / "out" / "model.onnx", batch)[0]) > 25
    assert (tmp_path / "out" / "1_Pooling" / "config.json").read_text() == "1_Pooling/config.json"
    assert (
        not list((tmp_path / "out").glob("*.safetensors"))
        and str(tmp_path) not in (tmp_path / "out" / "config.json").read_text()
    )
