"""Checkpoints from before cells, bags and einsum were layers.

Commit 1b0bec6 wrote `float_weights.safetensors`: for each case, the state of `prepared(case)` after four steps of Adam
at a rate of 0.01, and its output for the first batch.
"""

import copy
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import fxq
from tests.support import Lambda, sqnr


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
    saved = safetensors.torch.load_file(Path(__file__).parents[1] / "saved" / "float_weights.safetensors")
    state = {key.removeprefix(f"{case}/"): value for key, value in saved.items() if key.startswith(f"{case}/")}
    return state, state.pop("input"), state.pop("output")


@pytest.mark.parametrize("case", ["cell", "bag", "renumbered", "after a kernel"])
def test_it_computes_what_it_did_until_the_new_layers_are_enabled(case):
    (trainable, _), (state, x, expected) = prepared(case), checkpoint(case)
    holder = nn.ModuleDict({"net": copy.deepcopy(trainable)})
    holder.load_state_dict({f"net.{key}": value for key, value in state.items()})

    assert sqnr(expected, holder.net(x)) > 100
    assert sqnr(expected, holder.net.graph(x)) > 60
    assert 20 < sqnr(expected, holder.net.configure(enabled=True)(x)) < 100


def test_an_input_that_a_new_layer_shares_keeps_its_trained_scale():
    (trainable, _), (state, x, expected) = prepared("shared input"), checkpoint("shared input")
    trainable.load_state_dict(state)
    assert torch.equal(trainable.quantizers.cell_activation.log_gain, state["quantizers.a_activation.log_gain"])
    assert sqnr(expected, trainable(x)) > 35


@pytest.mark.parametrize(("case", "layer"), [("no longer last", "b"), ("no longer centred", "a")])
def test_scales_that_no_longer_fit_start_from_calibration(case, layer):
    (trainable, _), (state, _, _) = prepared(case), checkpoint(case)
    scales, weights = f"quantizers.{layer}_weight.base", f"model.{layer}.weight"
    calibrated = trainable.state_dict()[scales].clone()
    with pytest.warns(UserWarning, match=f"activation, {layer}_weight, {layer}_bias do not fit"):
        trainable.load_state_dict(state)
    assert torch.equal(trainable.state_dict()[scales], calibrated)
    assert torch.equal(trainable.state_dict()[weights], state[weights])


def test_other_mismatches_are_still_errors():
    trainable, _ = prepared("cell")
    old, new = checkpoint("cell")[0], trainable.state_dict()
    for state, lost in ((old, "quantizers.b_weight."), (old, "model.cell."), (new, "quantizers.cell_weight_1.")):
        with pytest.raises(RuntimeError, match="Missing key"):
            trainable.load_state_dict({key: value for key, value in state.items() if not key.startswith(lost)})
