"""State-space models, hybrids and layers that share a cache, against the float model."""

import pytest
import torch
import transformers

import fxq
from fxq.generative.caches import cache_shapes
from fxq.ir.linear_attention import linear_attention
from tests.generative.test_decoders import check_padding, in_genai, prompts
from tests.support import node_types, sqnr, tiny_decoder

pytestmark = [
    pytest.mark.skipif(not hasattr(transformers.Cache, "get_conv_state"), reason="each hybrid has a cache of its own"),
    pytest.mark.filterwarnings("ignore:The folder has no tokenizer", "ignore::fxq.SpeedWarning"),
]
SLOW = pytest.mark.exhaustive
TWO = {"num_hidden_layers": 2}
LINEAR = TWO | {"layer_types": ["linear_attention", "full_attention"]}
DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 2, "mamba_chunk_size": 8}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA = {"sliding_window": 6, "vocab_size_per_layer_input": 100, "hidden_size_per_layer_input": 16}
GEMMA |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}

# Each family's settings, and how many of its attentions are fused.
FAMILIES = {
    "falcon_h1": (MAMBA2 | {"mamba_d_ssm": 128}, 1),
    "lfm2": (TWO | {"layer_types": ["conv", "full_attention"]}, 1),
    "qwen3_5_text": (LINEAR | DELTA, 1),
    "kimi_linear": (LINEAR | EXPERTS | {"linear_head_dim": 16, "kv_lora_rank": 16, "num_key_value_heads": 4}, 0),
    "mamba": ({"state_size": 8}, 0),
    "mamba2": ({"num_heads": 8, "state_size": 8, "n_groups": 1, "chunk_size": 8}, 0),
    "gemma4_text": (GEMMA | {"global_head_dim": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1}, 4),
}


@pytest.mark.parametrize("family", [pytest.param(name, marks=[SLOW] * (name != "falcon_h1")) for name in FAMILIES])
def test_each_generates_in_pytorch_and_from_its_folder(family, tmp_path):
    settings, fused = FAMILIES[family]
    model, batches = tiny_decoder(family, **settings, initializer_range=0.05), prompts()
    for vector in (vector for vector in model.parameters() if vector.dim() == 1 and family == "gemma4_text"):
        vector.data /= 2  # it does not scale its scores, so with norms near 1 it magnifies all rounding
    quantized, ids = fxq.quantize(model, batches, scheme="w8", effort="fast"), batches[1]["input_ids"][:1]

    options = {"min_new_tokens": 4, "max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    made = quantized.convert().generate(ids, **options)
    assert sqnr(model(made.sequences).logits[:, -5:-1], torch.stack(made.logits, 1)) > 25

    quantized.export(tmp_path)
    assert sqnr(model(ids).logits[0, 8:], in_genai(tmp_path, ids[0], 9)) > 25
    assert node_types(tmp_path / "model.onnx")["GroupQueryAttention"] == fused
    check_padding(model, tmp_path, ["....xxxxxxxx", "xxxxxxxxxxxx", "xxxxx....xxx", "x........xxx"], [9, 10, 11, 12])
    check_padding(model, tmp_path, ["xxx" + "xxxx.." + "x"], [3, 9, 10])


@pytest.mark.parametrize("family", ["mamba", *(pytest.param(name, marks=SLOW) for name in ("mamba2", "qwen3_5_text"))])
def test_a_captured_recurrence_takes_any_length(family):
    model, longer = tiny_decoder(family, **FAMILIES[family][0]), torch.randint(100, (3, 70))
    graph = fxq.trace(model, torch.randint(100, (2, 5)))
    assert sqnr(model(longer).logits, graph(longer).logits) > 90


@pytest.mark.parametrize("has_beta", [False, True])
def test_the_gradient_of_a_recurrence_is_that_of_finite_differences(has_beta):
    shapes = [(1, 2, 3, 2), (1, 40, 2, 3), (1, 40, 2, 3), (1, 40, 2, 2), (1, 40, 2, 1, 1), *[(1, 40, 2)] * has_beta]
    operands = [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(linear_attention, operands, fast_mode=True)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("rwkv", TWO, "RwkvForCausalLM between tokens: it is not kept in transformers' DynamicCache"),
        ("minimax", TWO | {"num_local_experts": 2}, "not kept in transformers' DynamicCache"),
        ("zaya", {}, "its recurrence is neither"),
    ],
)
def test_another_kind_of_state_is_refused_with_its_reason(family, settings, reason):
    with pytest.raises(fxq.FxqError, match=reason):
        cache_shapes(tiny_decoder(family, **settings))
