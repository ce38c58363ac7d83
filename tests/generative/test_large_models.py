"""Weights that stay in their files, or in the user's model, give what weights in memory do."""

import pickle

import pytest
import torch
import transformers

import fxq
from fxq._support.deferred import Deferred
from fxq.capture import deferring
from fxq.cli import checkpoints
from fxq.ir.layers import all_layers
from fxq.passes.rotation import Rotation
from fxq.planning.insertion import without_quantizers
from fxq.planning.sizes import planned_bytes
from tests.support import sqnr, tiny_decoder


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(deferring, "_SMALLEST_DEFERRED", 1000)
    monkeypatch.setattr(deferring, "_MOST_WEIGHTS_HELD", 0)
    monkeypatch.setattr("fxq._support.deferred._MOST_BYTES_KEPT", 0)


def bytes_held(model):
    held = (tensor for tensor in model.state_dict().values() if tensor.dim() == 2 and not isinstance(tensor, Deferred))
    return sum(tensor.untyped_storage().nbytes() for tensor in held)


@pytest.mark.parametrize("source", ["file", "memory"])
@pytest.mark.sampled(2)
def test_a_deferred_model_gets_the_same_mixed_precision_and_holds_no_weight(source, tmp_path, request):
    model = tiny_decoder("llama", num_hidden_layers=2, tie_word_embeddings=True)
    model.model.layers[0].mlp.down_proj.weight.data *= 8
    model.bfloat16().save_pretrained(tmp_path)
    held, deferred = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32) for _ in range(2)
    )
    batches = list(torch.randint(100, (4, 4, 24)))
    least = planned_bytes(fxq.quantize(held, batches[:1], scheme="w4", effort="fast").graph)
    options = {"scheme": "w4", "max_size": least / 1e6 + 0.025}
    wanted = fxq.quantize(held, batches, **options)
    request.getfixturevalue("all_are_large")
    if source == "file":
        checkpoints.defer_weights(deferred := deferred.bfloat16(), tmp_path, torch.device("cpu"))
        deferred.model.rotary_emb = held.model.rotary_emb

    actual = fxq.quantize(deferred, batches, **options)
    assert "mixed-precision" in actual.summary() and "gptq" in actual.summary()
    assert sqnr(wanted(batches[0]).logits, actual(batches[0]).logits) > 60
    quantizers = filter(None, (layer.weight_quantizer for layer in all_layers(actual.graph)))
    assert not any(isinstance(quantizer.scale, Deferred) for quantizer in quantizers)
    assert bytes_held(actual) < 0.15 * bytes_held(wanted)
    actual.save(tmp_path / "saved.fxq")
    for copied in fxq.load(tmp_path / "saved.fxq"), pickle.loads(pickle.dumps(actual)):
        assert sqnr(wanted(batches[0]).logits, copied(batches[0]).logits) > 60


@pytest.mark.parametrize("change", [lambda weight: weight.detach()[0, 1].add_(1), lambda weight: weight.data.mul_(2)])
@pytest.mark.sampled(2)
def test_a_large_model_keeps_its_type_and_is_refused_once_it_has_changed(change, all_are_large, tmp_path):
    model, ids = tiny_decoder("llama").bfloat16(), torch.randint(100, (4, 12))
    quantized = fxq.quantize(model, [ids], scheme="w8", effort="fast")
    assert isinstance(all_layers(quantized.graph)[0].weight.value, Deferred)
    for logits in quantized(ids).logits, quantized.convert()(ids).logits:
        assert logits.dtype == torch.bfloat16 and sqnr(model(ids).logits.float(), logits.float()) > 20
    change(model.lm_head.weight)
    with pytest.raises(fxq.FxqError, match=r"'lm_head\.weight' has changed"):
        quantized.save(tmp_path / "saved.fxq")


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


@pytest.mark.exhaustive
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
