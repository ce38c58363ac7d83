"""Training obeys the kernels that `quantize` does, and the graph that exports computes what trained."""

import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import fxq
from fxq.api.targets import BACKENDS
from fxq.errors import SpeedWarning
from tests.support import Lambda, mlp, noise, small_bert, sqnr
from tests.training.models import Cnn, Tied, Vit, odd, prepared, trained

MODELS = {"cnn": functools.partial(Cnn, folds=False), "vit": Vit, "tied": Tied}
TARGETS = [name for name, backend in BACKENDS.items() if backend._holds_graph]  # the others take only language models
# ncnn has an integer kernel for no layer that reads tokens.
CASES = [(target, model) for target in TARGETS for model in MODELS if (target, model) != ("ncnn", "tied")]


@pytest.mark.parametrize(("target", "model"), CASES)
@pytest.mark.sampled(4)
def test_all_parameters_train_and_the_graph_computes_the_same(target, model):
    trainable, batches = prepared(MODELS[model], target=target)
    assert sqnr(trained(trainable, batches), trainable.graph(batches[0])) > 60
    assert all(parameter.grad is not None for parameter in trainable.parameters())


def test_a_model_that_the_runtime_keeps_float_is_prepared_with_a_warning():
    """An earlier checkpoint needs it to load into."""
    with pytest.warns(SpeedWarning, match="'ncnn' has an integer kernel for no layer"):
        trainable, batches = prepared(Tied, target="ncnn")
    assert trainable.target == "ncnn" and sqnr(trained(trainable, batches), trainable.graph(batches[0])) > 60
    with pytest.raises(fxq.FxqError, match="nothing to quantize"):
        prepared(Tied, target="ncnn", overrides={"*": "float"})


def test_a_constant_is_not_held_to_the_range_that_it_starts_with():
    trainable, batches = prepared(Vit, target="qnn-int")
    positions = trainable.model.positions.data.uniform_(-0.1, 0.1)
    assert sqnr(positions, trainable.graph.operations["add"]["other"].producer.quantizer(positions)) > 40
    assert sqnr(trainable(batches[0]), trainable.graph(batches[0])) > 60


@pytest.mark.parametrize(("make", "target", "scheme"), [(Cnn, "ncnn", "w8a8"), (odd, "tensorrt", "w4")])
@pytest.mark.sampled(1)
def test_a_runtime_declines_the_same_layers(make, target, scheme):
    trainable, batches = prepared(make, target=target, scheme=scheme)
    quantized = fxq.quantize(make().eval(), batches, target=target, scheme=scheme, effort="fast")
    assert dict(trainable.graph.plan) == dict(quantized.graph.plan)


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["onnxruntime", "qnn", "qnn-int"])
def test_transformers_train_with_the_mask_that_they_leave_out(target):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    vit = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=4, patch_size=2, **sizes))
    ids = torch.randint(100, (4, 6))
    texts = [{"input_ids": ids, "attention_mask": (torch.arange(6) < length).long().repeat(4, 1)} for length in (4, 6)]
    for model, batches in ((vit, [{"pixel_values": torch.randn(4, 3, 4, 4)}]), (small_bert("BertForMaskedLM"), texts)):
        trainable = fxq.prepare_qat(model, batches, target=target, effort="fast").eval()
        for batch in batches:
            assert sqnr(trainable(**batch).logits, trainable.graph(**batch)["logits"]) > 60


def test_a_decomposed_call_that_writes_in_place_trains():
    trainable, batches = prepared(
        lambda: nn.Sequential(nn.Linear(4, 4), nn.SiLU(True), nn.Linear(4, 2)), target="qnn-int"
    )
    assert sqnr(trained(trainable, batches), trainable.graph(batches[0])) > 60


def test_what_only_quantize_can_decompose_is_refused():
    model = Lambda(lambda m, x: m.b(F.prelu(m.a(x), m.slopes)), a=mlp(4, 4), b=mlp(4, 4))
    model.slopes = nn.Parameter(torch.rand(4))
    fxq.quantize(model, noise(8, 4), target="qnn-int", effort="fast")
    with pytest.raises(fxq.FxqError, match=r"prelu.*`quantize` may"):
        fxq.prepare_qat(model, noise(8, 4), target="qnn-int", effort="fast")


@pytest.mark.exhaustive
def test_a_smoothed_layer_that_a_budget_keeps_float_exports_as_it_trains():
    batches = [batch * torch.tensor([30.0] + [1] * 7) + 5 for batch in noise(32, 8)]
    trainable = fxq.prepare_qat(mlp(8, 8, 8, 4), batches, min_sqnr=33).eval()
    assert "Float" in trainable.summary() and sqnr(trainable(batches[0]), trainable.graph(batches[0])) > 60
