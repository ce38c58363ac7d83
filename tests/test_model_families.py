import pytest
import timm
import torch
import transformers
from torch import nn

import fxq
from tests.support import Lambda, check_export, images, kernels, mlp, noise, run, session, small_bert, sqnr, tokens


def test_a_transformers_model_takes_lengths_that_calibration_never_saw(path):
    model = small_bert()
    quantized = fxq.quantize(model, [transformers.BatchEncoding(tokens(length)) for length in (9, 12, 7, 12)])
    batch = tokens(30, size=1)

    assert type(quantized(**batch)) is type(model(**batch))
    check_export(model, quantized, path, *batch.values())
    assert [(i.name, i.shape) for i in session(path).get_inputs()] == [(name, ["batch", "length"]) for name in batch]
    assert [output.name for output in session(path).get_outputs()] == ["last_hidden_state", "pooler_output"]


def test_hooks_that_a_first_call_installs_are_not_left_behind():
    model, batch = small_bert(), tokens(12) | {"output_hidden_states": True}
    trainable = fxq.prepare_qat(model, [batch], effort="fast")
    assert len(trainable(**batch).hidden_states) == len(model(**batch).hidden_states) == 2


def test_padding_does_not_shape_the_ranges():
    model, batches = small_bert(), [tokens(12) for _ in range(4)]
    other_padding = [{**b, "input_ids": b["input_ids"] + 7 * (1 - b["attention_mask"])} for b in batches]
    first, second = (fxq.quantize(model, given, effort="fast") for given in (batches, other_padding))
    assert sqnr(dict(first.state_dict()), dict(second.state_dict())) > 100


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        ("gpt2", "w8a8"),
        ("llama", "w4"),
        *(pytest.param(*own, marks=pytest.mark.exhaustive) for own in (("gpt2", "w4"), ("llama", "w8a8"))),
    ],
)
@pytest.mark.sampled(3)
def test_language_models_with_tied_embeddings(family, scheme, path):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 96}
    config = transformers.AutoConfig.for_model(family, vocab_size=100, tie_word_embeddings=True, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    quantized = fxq.quantize(model, [torch.randint(100, (4, 16)) for _ in range(4)], scheme=scheme)
    quantized.export(path)

    ids = torch.randint(100, (1, 23))
    [actual] = run(path, ids)
    assert sqnr(quantized(ids).logits, actual) - 6 > sqnr(model(ids).logits, actual) > (25 if scheme == "w8a8" else 14)


@pytest.mark.exhaustive
def test_a_hybrid_keeps_its_layers_on_integer_kernels(path):
    model = timm.models.ConvNeXt(depths=(1, 1, 1, 1), dims=(8, 8, 16, 16), num_classes=5, ls_init_value=0.5).eval()
    batches = images(size=32)
    check_export(model, fxq.quantize(model, batches), path, batches[0], nearer_db=1)
    assert not kernels(path).keys() & {"Conv", "MatMul", "Gemm", "FusedConv"}


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_take_any_length_and_pass_their_state(kind, path):
    def batch(length, size):
        state = torch.randn(2, size, 16)
        return torch.randn(size, length, 8), (state, -state) if kind is nn.LSTM else state

    model = kind(8, 16, num_layers=2, batch_first=True).eval()
    quantized = fxq.quantize(model, [batch(5, 4), batch(5, 4)])
    check_export(model, quantized, path, *batch(11, 3), least_db=35)
    assert session(path).get_outputs()[0].shape[1] != 5


@pytest.mark.exhaustive
def test_multihead_attention_takes_any_length(path):
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    quantized = fxq.quantize(model, noise(4, 6, 16))
    check_export(model, quantized, path, torch.randn(3, 11, 16))
    assert "4 of 4 layers" in quantized.summary()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_float_types_keep_their_interface(dtype, path):
    model, batches = mlp(6, 8, 3).to(dtype), [x.to(dtype) for x in noise(8, 6)]
    quantized = fxq.quantize(model, batches)
    quantized.export(path)
    assert quantized(batches[0]).dtype == dtype
    assert sqnr(model(batches[0]), quantized(batches[0])) > 30


def test_calibration_at_batch_size_one_leaves_the_batch_dynamic(path):
    model = mlp(6, 8, 3)
    check_export(model, fxq.quantize(model, noise(1, 6, count=40)), path, torch.randn(5, 6) / 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: torch.cond(x.sum() > 0, lambda y: y.relu(), lambda y: -y, (m.fc(x),)),
        lambda m, x: torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y.sin()), (torch.tensor(0), m.fc(x)))[1],
    ],
)
@pytest.mark.sampled(2)
def test_control_flow_survives_with_its_subgraphs(function, path):
    model, batches = Lambda(function, fc=nn.Linear(6, 6)), noise(8, 6)
    fxq.quantize(model, batches).save(path.with_suffix(".fxq"))
    quantized = fxq.load(path.with_suffix(".fxq"))

    assert [len(op.subgraphs) for op in quantized.graph.operations.values() if op.subgraphs] == [2]
    for x in (batches[0].abs(), -batches[0].abs()):
        check_export(model, quantized, path, x)


def test_named_submodules_are_quantized_inside_a_loop_that_cannot_be_captured(path):
    def decode(m, x):
        state = m.encoder(x)
        for _ in range(1 + int(x.sum() > 0)):
            state = m.step(state)
        return state

    model, batches = Lambda(decode, encoder=mlp(6, 8, 8), step=mlp(8, 8, 8)), noise(8, 6)
    quantized = fxq.quantize(model, batches, submodules=["encoder", "step"], overrides={"step.2": "float"})

    assert 25 < sqnr(model(batches[0]), quantized(batches[0])) < 80
    assert type(model.step) is nn.Sequential and "1 of 2 layers" in quantized.parts["step"].summary()
    check_export(model.encoder, quantized.parts["encoder"], path, batches[0])
    with pytest.raises(fxq.FxqError, match="Did you mean 'encoder'"):
        fxq.quantize(model, batches, submodules=["encodr"])
