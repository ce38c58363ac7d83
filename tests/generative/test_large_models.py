"""Weights that stay in their files give what weights in memory do."""

import pytest
import torch
import transformers

import fxq
from fxq._support.deferred import Deferred
from fxq.cli import checkpoints
from fxq.ir.layers import all_layers
from fxq.passes.rotation import Rotation
from fxq.planning.insertion import without_quantizers
from tests.support import sqnr, tiny_decoder


def test_a_deferred_model_quantizes_alike_and_holds_no_weight(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_SMALLEST_DEFERRED", 1000)
    tiny_decoder("llama", tie_word_embeddings=True).bfloat16().save_pretrained(tmp_path)
    held, deferred = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=own) for own in (torch.float32, "auto")
    )
    checkpoints.defer_weights(deferred, tmp_path, torch.device("cpu"))
    batches = list(torch.randint(100, (4, 4, 24)))

    wanted, actual = (fxq.quantize(own, batches, scheme="w4") for own in (held, deferred))
    assert "gptq" in actual.summary() and sqnr(wanted(batches[0]).logits, actual(batches[0]).logits) > 60
    large = [
        own for name, own in actual.state_dict().items() if name.endswith(("weight", "code_offsets")) and own.dim() == 2
    ]
    assert len(large) == 17 and all(isinstance(own, Deferred) for own in large)
    actual.save(tmp_path / "saved.fxq")
    assert sqnr(wanted(batches[0]).logits, fxq.load(tmp_path / "saved.fxq")(batches[0]).logits) > 60


def sqnr_of_worst_weight(graph):
    """Steadier than that of the logits, in which these outliers flip the attention."""
    layers = [own for own in all_layers(graph) if own.weight_quantizer and own.weight_quantizer.format.bits == 4]
    return min(sqnr(own.weight.value, own.weight_quantizer(own.weight.value)) for own in layers)


@pytest.mark.parametrize(
    ("family", "settings", "rotates"),
    [
        ("qwen2", {"tie_word_embeddings": True}, True),
        pytest.param("mixtral", {"num_local_experts": 2}, True, marks=pytest.mark.exhaustive),
        pytest.param("gpt2", {}, False, marks=pytest.mark.exhaustive),
        pytest.param("gemma2", {"attn_implementation": "eager"}, False, marks=pytest.mark.exhaustive),
    ],
)
def test_rotation_keeps_the_float_result_and_spreads_outliers(family, settings, rotates):
    model, ids = tiny_decoder(family, **settings), torch.randint(100, (4, 12))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if any(reader in name for reader in ("k_proj", "v_proj", "up_proj")) and weight.dim() > 1:
                weight[..., 3::32] *= 10
    quantized = fxq.quantize(model, [ids], scheme="w4", effort="fast")
    before = sqnr_of_worst_weight(quantized.graph)

    assert Rotation().apply(quantized.graph, []) == rotates
    assert sqnr(model(ids).logits, without_quantizers(quantized.graph)(ids).logits) > 80
    assert (sqnr_of_worst_weight(quantized.graph) > before + 1) == rotates
    assert sqnr(quantized(ids).logits, quantized.convert()(ids, use_cache=True).logits) > 22


def test_a_budget_keeps_the_layers_that_the_default_widened():
    model = tiny_decoder("llama", num_hidden_layers=3, vocab_size=400, tie_word_embeddings=True)
    batches = list(torch.randint(400, (4, 4, 24)))
    default = fxq.quantize(model, batches, scheme="w4")
    budgeted = fxq.quantize(model, batches, scheme="w4", min_sqnr=default.sqnr + 0.3)
    before, after = (
        {own.name for own in all_layers(one.graph) if not own.weight_quantizer or own.weight_quantizer.format.bits == 8}
        for one in (default, budgeted)
    )
    assert "Raised to w8 (for accuracy)" in default.summary() and before < after


@pytest.mark.exhaustive
def test_the_best_effort_gives_8_bits_to_the_layer_that_matters():
    model, batches = tiny_decoder("llama", num_hidden_layers=2), list(torch.randint(100, (4, 4, 24)))
    with torch.no_grad():
        model.model.layers[1].self_attn.v_proj.weight *= 8
    quantized = fxq.quantize(model, batches, scheme="w4", effort="best", steps=2)
    widened = next(line for line in quantized.summary().splitlines() if line.startswith("At 8 bits"))
    assert "layers.1.self_attn.v_proj" in widened and quantized.sqnr > fxq.quantize(model, batches, scheme="w4").sqnr
