"""Checkpoints that hold no plan.

Commit a446527 wrote `trained_without_plan.safetensors.gz`: for each case in `models.SAVED`, the state of the model and
of SGD after three steps, the output for the first batch, and that output after one more step.

Commit 1b0bec6, from before cells, bags and einsum were layers, wrote `float_weights.safetensors`: for each case, the
state of `prepared(case)` after four steps of Adam at a rate of 0.01, and its output for the first batch.
"""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxq
from tests.support import Lambda, sqnr
from tests.training import models


def weight(*shape):
    return nn.Parameter(torch.randn(shape) / 3)


def linear():
    return nn.Linear(8, 8)


def mixed(m, x):
    return torch.einsum("bd,dk->bk", x, m.w)


def ids(x):
    return (x[:, :3] > 1).long()


MODELS = {
    "cell": lambda: Lambda(lambda m, x: m.b(m.cell(m.a(x).relu())[0]), a=linear(), cell=nn.LSTMCell(8, 8), b=linear()),
    "bag": lambda: Lambda(lambda m, x: m.a(x + m.bag(ids(x))), bag=nn.EmbeddingBag(2, 8), a=linear()),
    "renumbered": lambda: Lambda(lambda m, x: F.linear(mixed(m, x).tanh(), m.v), w=weight(8, 8), v=weight(8, 8)),
    "after a kernel": lambda: Lambda(
        lambda m, x: mixed(m, m.a(x[..., None]).relu().flatten(1)), a=nn.Conv1d(8, 8, 1), w=weight(8, 8)
    ),
    "shared input": lambda: Lambda(lambda m, x: m.cell(x) + m.a(x), cell=nn.RNNCell(8, 8), a=linear()),
    "no longer centred": lambda: Lambda(lambda m, x: mixed(m, x) + m.a(x), w=weight(8, 8), a=linear()),
    "no longer last": lambda: Lambda(lambda m, x: mixed(m, m.b(m.a(x).tanh())), a=linear(), b=linear(), w=weight(8, 8)),
}


def prepared(case):
    torch.manual_seed(0)
    model, batches = MODELS[case](), list(torch.randn(4, 16, 8) * torch.tensor([20.0] + [1] * 7) + 2)
    return fxq.prepare_qat(model, batches, scheme="w4a8" if case == "no longer last" else "w8a8").eval(), batches


def checkpoint(case):
    state = models.saved("float_weights.safetensors", case)
    return state, state.pop("input"), state.pop("output")


def loaded(case):
    """Prepared from other weights and batches than the run that is loaded, unless a budget depends on those."""
    make, options = models.SAVED[case]
    trainable, _ = models.prepared(make, seed=int(case != "budget"), **options)
    state = models.saved("trained_without_plan.safetensors.gz", case)
    rest = {key: state.pop(key) for key in list(state) if key.startswith(("input", "output", "momentum"))}
    trainable.load_state_dict(state)
    return trainable, rest


@pytest.mark.parametrize("case", models.SAVED)
@pytest.mark.sampled(3)
def test_it_computes_what_it_did_and_trains_on_with_its_optimizer(case):
    trainable, saved = loaded(case)
    for model in (trainable, *([] if case == "parts" else [trainable.graph])):
        assert sqnr(saved["output"], model(saved["input"])) > 80
    make, options = models.SAVED[case]
    again, _ = models.prepared(make, **options)
    again.load_state_dict(trainable.state_dict())

    optimizer = torch.optim.SGD(again.parameters(), 0.1, momentum=0.9)
    state = {index: {"momentum_buffer": saved[f"momentum {index}"]} for index, _ in enumerate(again.parameters())}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    assert sqnr(saved["output after a step"], models.trained(again, [saved["input"]], optimizer)) > 60


@pytest.mark.exhaustive
def test_export_names_a_layer_that_the_runtime_cannot_run(path):
    trainable, _ = loaded("tensorrt")
    with pytest.raises(fxq.FxqError, match=r"odd number of outputs, as in 1\."):
        trainable.export(path)
    trainable.configure("1", enabled=False).export(path)
    with pytest.warns(fxq.AccuracyWarning, match="run grouped in float"):
        loaded("ncnn")[0].export(path)


@pytest.mark.parametrize("case", MODELS)
@pytest.mark.sampled(3)
def test_layers_that_it_trained_in_float_stay_so(case):
    (trainable, _), (state, x, expected) = prepared(case), checkpoint(case)
    holder = nn.ModuleDict({"net": copy.deepcopy(trainable)})
    holder.load_state_dict({f"net.{key}": value for key, value in state.items()})

    assert sqnr(expected, holder.net(x)) > 100
    assert sqnr(expected, holder.net.graph(x)) > 60


def test_other_mismatches_are_still_errors():
    trainable, _ = prepared("cell")
    old, new = checkpoint("cell")[0], trainable.state_dict()
    for state, lost in ((old, "quantizers.b_weight."), (old, "model.cell."), (new, "quantizers.cell_weight_1.")):
        with pytest.raises(RuntimeError, match="Missing key"):
            copy.deepcopy(trainable).load_state_dict({key: state[key] for key in state if not key.startswith(lost)})
