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


def test_a_size_goes_to_the_layer_that_matters_and_the_folder_keeps_to_it(tmp_path):
    model = tiny_decoder("llama", num_hidden_layers=2, vocab_size=400, tie_word_embeddings=True)
    model.model.layers[0].mlp.down_proj.weight.data *= 8
    batches = list(torch.randint(400, (4, 4, 24)))
    plain = fxq.quantize(model, batches, scheme="w4")
    megabytes = fxq.analyze(plain, batches, samples=1).curve[0].megabytes + 0.03
    sized = fxq.quantize(model, batches, scheme="w4", max_size=megabytes)
    sized.export(f"{tmp_path}/llama/", check=False)
    wide = {layer.name for layer in all_layers(sized.graph) if layer.weight_quantizer.format.bits == 8}
    assert "model.layers.0.mlp.down_proj" in wide and sized.sqnr > plain.sqnr + 1
    assert sum(file.stat().st_size for file in tmp_path.glob("llama/*.onnx*")) <= megabytes * 1e6
