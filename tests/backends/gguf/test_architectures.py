"""Files against transformers' own models, in llama.cpp and in its stand-in."""

import pytest
import torch

import fxq
from fxq.backends.gguf.architectures import Decoder
from fxq.backends.gguf.reference import ReferenceSession
from fxq.backends.gguf.session import LlamaCppSession
from tests.backends.gguf.support import HAS_LLAMA_CPP, decoder, text_batches, usual_tokenizer
from tests.support import skip_on, sqnr, tiny_decoder


def rope(kind, original=None, **settings):
    length = {"original_max_position_embeddings": original} if original else {}
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **length, **settings}}


def longrope(original, pairs):
    factors = {"short_factor": torch.linspace(1, 2, pairs).tolist(), "long_factor": [4.0] * pairs, "factor": 8.0}
    return rope("longrope", original, **factors, partial_rotary_factor=pairs / 8)


GEMMA = {
    "num_hidden_layers": 2,
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention"],
    "query_pre_attn_scalar": 9,
    "final_logit_softcapping": 2.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e3, "factor": 4.0},
    },
}
LLAMA3 = rope("llama3", 16, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
MODELS = {
    "llama3": ("llama", LLAMA3 | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "gemma3": ("gemma3_text", GEMMA),
    "mistral": ("mistral", rope("linear", factor=3.0) | {"head_dim": 32}),
    "qwen2": ("qwen2", {}),
    "qwen3 with yarn": ("qwen3", rope("yarn", 32, factor=4.0, attention_factor=1.4) | {"head_dim": 32}),
    "phi3": ("phi3", {}),
    "phi3, long": ("phi3", longrope(16, 4) | {"original_max_position_embeddings": 16}),
    "phi3, short": ("phi3", longrope(4096, 8) | {"max_position_embeddings": 32768}),
    "llama, long": ("llama", longrope(16, 8)),
    "gemma3, all sliding": ("gemma3_text", {"head_dim": 32}),
    "odd rows": ("llama", {"intermediate_size": 72}),
}


def centred(logits):
    return logits - logits.mean(-1, keepdim=True)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled(6)
@torch.no_grad()
def test_an_architecture_computes_what_transformers_does(name, tmp_path):
    if name.endswith((", long", ", short")):
        skip_on("transformers", "5.0.0", "has a LongRoPE that cannot be captured")
    family, settings = MODELS[name]
    model, batches, path = decoder(family, **settings | {"initializer_range": 0.1}), text_batches(), tmp_path / "m.gguf"
    fxq.quantize(model, batches, target="llama.cpp", effort="fast").export(path, tokenizer=usual_tokenizer())
    ids = batches[0][:1]
    for session in (ReferenceSession, LlamaCppSession) if HAS_LLAMA_CPP else (ReferenceSession,):
        assert sqnr(centred(model(ids).logits), centred(*session(path)([ids]))) > 31


UNEVEN = GEMMA | {"num_hidden_layers": 3, "layer_types": ["full_attention", "sliding_attention", "sliding_attention"]}


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("gpt2", {}, "GPT2LMHeadModel, whose architecture is 'gpt2'"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("llama", rope("dynamic", factor=2.0), "rope_type='dynamic'"),
        ("qwen2", LLAMA3, "rope_type='llama3'"),
        ("qwen2", {"head_dim": 32}, "head_dim=32"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0}, "sliding_window=8"),
        ("qwen3", {"attention_bias": True}, "attention_bias=True"),
        ("qwen3", rope("yarn", 32, factor=4.0, beta_fast=8.0), "beta_fast=8"),
        ("mistral", {"sliding_window": 16}, "sliding_window=16"),
        ("gemma3_text", {"attn_logit_softcapping": 2.0}, "attn_logit_softcapping=2.0"),
        ("gemma3_text", UNEVEN, "layer_types"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused_before_a_batch_is_read(family, settings, named):
    with pytest.raises(fxq.FxqError, match=named):
        fxq.quantize(tiny_decoder(family, **settings), map(pytest.fail, ["a batch was read"]), target="llama.cpp")


def test_the_context_ends_where_a_long_window_would_start_to_slide():
    model = tiny_decoder("mistral", sliding_window=4096, max_position_embeddings=32768)
    assert Decoder(model).settings["llama.context_length"] == 4096
