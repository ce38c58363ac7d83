"""Folders against what transformers and compressed-tensors make of them."""

import functools
import json

import pytest
import safetensors.torch
import torch
import transformers
from compressed_tensors.quantization.lifecycle.forward import forward_quantize

import fxq
from fxq._support.deferred import Deferred
from fxq.backends.compressed_tensors import packing, writer
from fxq.capture import deferring
from fxq.cli import checkpoints
from fxq.ir.layers import all_layers
from fxq.passes.channel_scaling import ChannelScaling
from fxq.passes.protocol import Samples, run_pass
from tests.support import mlp, noise, skip_on, small_bert, sqnr, tiny_decoder

pytestmark = [
    pytest.mark.filterwarnings("ignore:The folder has no tokenizer"),
    pytest.mark.filterwarnings("ignore::fxq.errors.AccuracyWarning"),
]
SLOW = pytest.mark.exhaustive
FP8 = functools.partial(fxq.Format, 8, symmetric=True, exponent_bits=4)
SCHEMES = {name: name for name in ("w4", "w8", "w8a8", "w8a8-dynamic", "fp8", "nvfp4", "mxfp4")} | {
    "symmetric": fxq.Scheme(fxq.Format(4, symmetric=True, granularity=64, scale="bfloat16")),
    "fp8-dynamic": fxq.Scheme(FP8(granularity="channel"), FP8(granularity="token"), dynamic=True),
}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
FAMILIES = {
    "mixtral": EXPERTS,
    "qwen2_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "deepseek_v3": {"kv_lora_rank": 32, "qk_rope_head_dim": 16, "num_key_value_heads": 4},
    "gpt_neox": {},
    "gemma3_text": {},
    "phi3": {},
}


def tokens():
    return list(torch.randint(3, 100, (4, 2, 20)))


def quantized(model, scheme, effort="fast", **options):
    return fxq.quantize(model, tokens(), target="vllm", scheme=scheme, effort=effort, **options)


def loaded(folder, dtype=torch.float32):
    """And unpacked, which the first call does."""
    (model := transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype))(tokens()[0])
    return model.requires_grad_(False)


def agreement(simulation, folder):
    ids = tokens()[0]
    return sqnr(simulation(ids).logits, loaded(folder)(ids).logits)


def groups(folder):
    return list(json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"].values())


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", SCHEMES)
def test_each_layer_rounds_as_it_was_simulated(name, tmp_path):
    model = tiny_decoder("llama")
    model.model.layers[0].self_attn.k_proj.weight.data *= 5  # so that fused layers would differ in their global scale
    (simulation := quantized(model, SCHEMES[name])).export(tmp_path / "out")
    result = loaded(tmp_path / "out", "auto")
    stored = safetensors.torch.load_file(tmp_path / "out/model.safetensors")

    layers = [layer for layer in all_layers(simulation.graph) if layer.weight_quantizer]
    assert len(layers) == 7 and [group["targets"] for group in groups(tmp_path / "out")] == [["Linear"]]
    for layer in layers:
        module = result.get_submodule(layer.name)
        assert sqnr(layer.weight_quantizer(layer.weight.value), module.weight.float()) > 120
        assert (stored[f"{layer.name}.weight_scale"].float() > 0).all()
        if inputs := module.quantization_scheme.input_activations:
            values = torch.randn(1, 50, layer.weight.shape[1]) / 2
            rounded = forward_quantize(module, values, "input", inputs)
            # For a token of integers the library divides the peak by 127.5, and vLLM's kernel by 127.
            assert sqnr(layer.input.quantizer(values), rounded) > (38 if name == "w8a8-dynamic" else 45)
    assert len({float(stored.get(f"{layer.name}.weight_global_scale", 1)) for layer in layers[:3]}) == 1


@SLOW
@pytest.mark.parametrize("family", FAMILIES)
def test_other_decoders_keep_the_names_of_their_checkpoints(family, tmp_path):
    (model := tiny_decoder(family, **FAMILIES[family])).save_pretrained(tmp_path / "float")
    (simulation := quantized(model, "w4", "balanced")).export(tmp_path / "out")
    published, written = (
        safetensors.torch.load_file(tmp_path / name / "model.safetensors") for name in ("float", "out")
    )

    assert {name.rpartition(".")[0] for name in published} == {name.rpartition(".")[0] for name in written}
    assert sum(name.endswith("weight_packed") for name in written) >= 4
    assert not any(".gate.weight_" in name for name in written)
    ids = tokens()[0]
    errors = (simulation(ids).logits - loaded(tmp_path / "out")(ids).logits).norm(dim=2) / model(ids).logits.norm(dim=2)
    assert errors.median() < 0.01  # a router may choose otherwise for a token or two


def test_fused_layers_follow_an_override_and_are_named_one_by_one(tmp_path):
    simulation = quantized(tiny_decoder("llama"), "w4", overrides={"*.k_proj": "w8", "*.up_proj": "float"})
    simulation.export(tmp_path)
    widths = {
        target.rpartition(".")[2]: group["weights"]["num_bits"]
        for group in groups(tmp_path)
        for target in group["targets"]
    }
    assert widths == {"q_proj": 8, "k_proj": 8, "v_proj": 8, "o_proj": 4, "down_proj": 4}
    assert agreement(simulation, tmp_path) > 60


@SLOW
@pytest.mark.parametrize(("family", "settings"), [("llama", {}), ("mixtral", EXPERTS)])
def test_a_size_is_spent_and_kept(family, settings, tmp_path):
    model = tiny_decoder(family, num_hidden_layers=2, **settings)
    quantized(model, "w4").export(tmp_path, check=False)
    least = (tmp_path / "model.safetensors").stat().st_size
    quantized(model, "w4", max_size=(least + 30_000) / 1e6).export(tmp_path)
    assert least + 10_000 < (tmp_path / "model.safetensors").stat().st_size <= least + 30_000


@SLOW
@pytest.mark.parametrize("scheme", ["w4", "w8a8", "nvfp4"])
def test_what_was_trained_and_saved_exports_and_verifies(scheme, tmp_path):
    trainable = fxq.prepare_qat(tiny_decoder("qwen2"), batches := tokens(), target="vllm", scheme=scheme)
    optimizer = torch.optim.Adam(trainable.parameters(), lr=0.02)
    trainable(batches[0], labels=batches[0]).loss.backward()
    optimizer.step()
    trainable.export(tmp_path / "trained")
    trainable.save(tmp_path / "saved.fxq")
    (restored := fxq.load(tmp_path / "saved.fxq")).export(tmp_path / "restored")

    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("trained", "restored")}) == 1
    assert fxq.verify(restored, tmp_path / "trained", batches)
    assert fxq.verify(quantized(tiny_decoder("qwen2"), scheme), tmp_path / "trained", batches).is_wrong


@SLOW
def test_weights_that_stay_in_their_files_go_into_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(deferring, "_SMALLEST_DEFERRED", 1000)
    monkeypatch.setattr(writer, "_SHARD_BYTES", 20_000)
    tiny_decoder("llama").bfloat16().save_pretrained(tmp_path / "float")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "float")
    checkpoints.defer_weights(model, tmp_path / "float", torch.device("cpu"))
    simulation = quantized(model, "w4")
    assert run_pass(ChannelScaling(), simulation.graph, Samples([]))
    simulation.export(tmp_path / "out")

    assert all(isinstance(layer.weight.value, Deferred) for layer in all_layers(simulation.graph))
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 2 and agreement(simulation, tmp_path / "out") > 60


@SLOW
def test_a_wrong_folder_does_not_appear(tmp_path, monkeypatch):
    simulation, in_words = quantized(tiny_decoder("llama"), "w4"), packing._in_words
    monkeypatch.setattr(packing, "_in_words", lambda codes, format: in_words(codes.clamp(max=14), format))
    with pytest.raises(fxq.FxqError, match="Nothing was written"):
        simulation.export(tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (small_bert, "BertModel is none"),
        (lambda: tiny_decoder("gpt2"), "GPT2LMHeadModel: its layers are no nn.Linear"),
        (lambda: tiny_decoder("falcon"), "FalconForCausalLM: .* reads weights that would be packed"),
        (lambda: tiny_decoder("granitemoe", **EXPERTS), "GraniteMoeForCausalLM: .* as one tensor"),
    ],
)
def test_a_model_is_refused_before_a_batch_is_read(make, cause):
    if "Moe" in cause:
        skip_on("transformers", "5.0.0", "gives these experts a module of their own")
    with pytest.raises(fxq.FxqError, match=cause):
        fxq.quantize(make(), (pytest.fail() for _ in range(1)), target="vllm")


def test_a_mixture_is_refused_before_it_trains():
    skip_on("transformers", "5.0.0", "gets every mixture refused, for another reason")
    with pytest.raises(fxq.FxqError, match=r"in training, model\.layers\.0\.mlp\.experts"):
        fxq.prepare_qat(tiny_decoder("mixtral", **EXPERTS), tokens(), target="vllm")


@SLOW
def test_a_budget_mixes_formats(tmp_path):
    quantized(tiny_decoder("llama", num_hidden_layers=2), "w8a8", min_sqnr=31).export(tmp_path)
    assert {group["format"] for group in groups(tmp_path)} == {"int-quantized", "pack-quantized"}


def test_a_plain_module_simulates_and_does_not_export(tmp_path):
    model, batches = mlp(32, 32, 32), noise(4, 32)
    simulation = fxq.quantize(model, batches, target="vllm", scheme="nvfp4", effort="fast")
    assert 10 < sqnr(model(batches[0]), simulation(batches[0])) < 30
    with pytest.raises(fxq.FxqError, match="Quantize the transformers model itself"):
        simulation.export(tmp_path / "out")
    with pytest.raises(fxq.FxqError, match="writes a folder"):
        simulation.export(tmp_path / "model.gguf")
