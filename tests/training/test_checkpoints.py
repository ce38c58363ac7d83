"""A checkpoint holds its plan, and loading restores that."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn

import fxq
from tests.support import run, sqnr
from tests.training.models import Cnn, Tied, Vit, deep, prepared, saved, trained

PLAN = "quantizers._extra_state"


@pytest.mark.parametrize(
    ("make", "first", "second"),
    [
        (Cnn, {"scheme": "w4a4"}, {}),
        (Cnn, {"overrides": {"grouped": "float", "stem": "float"}}, {"scales": "averaged"}),
        (Cnn, {}, {"overrides": {"head": "float"}, "target": "tensorrt"}),
        (Vit, {"target": "qnn"}, {"scheme": "w8a8-dynamic"}),
        (Tied, {"effort": "balanced"}, {}),
        (deep, {"scheme": "w4", "submodules": ["0", "2"]}, {"submodules": ["0", "2"]}),
    ],
)
@pytest.mark.sampled(3)
def test_a_model_prepared_otherwise_computes_and_trains_as_the_saved_one(make, first, second):
    (original, batches), (resumed, _) = prepared(make, **first), prepared(make, seed=1, **second)
    expected, module, before = trained(original, batches), resumed.model, dict(resumed.named_parameters())
    resumed.load_state_dict(safetensors.torch.load(safetensors.torch.save(original.state_dict())))

    assert torch.equal(resumed(batches[0]), expected)
    if "submodules" not in first:
        assert sqnr(expected, resumed.graph(batches[0])) > 60
    assert resumed.model is module
    for name, parameter in resumed.named_parameters():
        assert name not in before or before[name].shape != parameter.shape or before[name] is parameter
    assert torch.equal(trained(resumed, batches), trained(original, batches))


def test_with_an_equal_plan_nothing_is_rebuilt_and_an_earlier_optimizer_works():
    (original, batches), (resumed, _) = prepared(Cnn), prepared(Cnn, seed=1)
    trained(original, batches)
    quantizers, optimizer = list(resumed.quantizers.modules()), torch.optim.Adam(resumed.parameters(), 0.01)
    assert resumed.state_dict()[PLAN].shape == original.state_dict()[PLAN].shape
    resumed.load_state_dict(original.state_dict())

    assert list(resumed.quantizers.modules()) == quantizers
    assert torch.equal(trained(resumed, batches, optimizer), trained(original, batches))


def test_swapped_norms_and_programs_take_another_plan_too():
    original, batches = prepared(Cnn, scheme="w4a4")
    expected = trained(original, batches)
    swapped = nn.SyncBatchNorm.convert_sync_batchnorm(prepared(Cnn)[0])
    swapped.load_state_dict(original.state_dict())
    assert torch.equal(swapped(batches[0]), expected)

    graph = fxq.trace(deep(), batch := torch.randn(8, 4))
    narrow, wide = (fxq.prepare_qat(graph, [batch], scheme=scheme, effort="fast").eval() for scheme in ("w4a4", "w8a8"))
    wide.load_state_dict(narrow.state_dict())
    assert torch.equal(wide(batch), narrow(batch))


def test_a_smoothed_head_leaves_its_tied_table_alone():
    trainable, batches = prepared(Tied)
    trainable.load_state_dict(trainable.state_dict() | {"quantizers.head_activation.smoothing": torch.rand(4) + 0.5})
    assert sqnr(trainable(batches[0]), trainable.graph(batches[0])) > 60


def test_a_checkpoint_that_does_not_fit_is_refused_and_changes_nothing():
    (trainable, batches), narrow = prepared(deep), prepared(deep, scheme="w4a4")[0].state_dict()
    before, expected = copy.deepcopy(trainable.state_dict()), trainable(batches[0])
    for state, message in (
        (prepared(Cnn)[0].state_dict(), "of another model"),
        (narrow | {PLAN: narrow[PLAN].flip(0)}, "damaged"),
        ({key: value for key, value in narrow.items() if "2_weight" not in key}, "some are lost"),
    ):
        with pytest.raises(fxq.FxqError, match=message):
            trainable.load_state_dict(state)
    torch.testing.assert_close(trainable.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(trainable(batches[0]), expected)


def test_the_first_version_with_a_plan_loads():
    state, (trainable, _) = saved("trained_v1.safetensors.gz", "qnn"), prepared(Vit)
    batch, expected = state.pop("input"), state.pop("output")
    trainable.load_state_dict(state)
    assert sqnr(expected, trainable(batch)) > 80


@pytest.mark.parametrize(("target", "gain"), [("onnxruntime", 6), ("qnn-int", 2)])
@pytest.mark.sampled(1)
def test_layers_that_a_budget_raised_train_and_load_without_the_budget(target, gain, path):
    resumed, batches = prepared(Cnn, target=target)
    budget = sqnr(resumed.teacher(inputs := torch.cat(batches)), resumed(inputs)) + gain
    original, _ = prepared(Cnn, target=target, min_sqnr=budget)
    assert "Raised to w8" in original.summary()
    expected = trained(original, batches)
    resumed.load_state_dict(original.state_dict())

    assert torch.equal(resumed(batches[0]), expected) and dict(resumed.graph.plan) == dict(original.graph.plan)
    resumed.export(path)
    assert sqnr(expected, run(path, batches[0])) > 50
