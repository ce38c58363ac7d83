"""Blame goes where the error arises, and advice does what it says."""

import re

import pytest
import torch
from torch import nn

import fxq
from fxq.execution.gains import predicted_noise
from fxq.execution.sample import batches_from
from tests.support import UNREFINED, mlp, noise, sqnr


def ruined():
    """Its first layer must find a faint signal beside a loud one that all inputs share."""
    model, batches = mlp(8, 64, 256, 256, 16), noise(16, 8, count=12)
    model[0].weight.data -= model[0].weight.data.mean(1, keepdim=True)
    for layer in model[::2]:
        layer.bias.data.zero_()
    return model, [x + 50 * torch.randn(16, 1) for x in batches]


def test_the_default_keeps_a_ruinous_layer_float_and_says_so():
    model, [unseen, *seen] = ruined()
    quantized = fxq.quantize(model, seen)
    assert sqnr(model(unseen), quantized(unseen)) > 28 and re.search(r"for accuracy\): 0\n", quantized.summary())


def test_it_leaves_alone_what_the_user_overrode():
    model, batches = ruined()
    with pytest.warns(fxq.AccuracyWarning):
        assert "for accuracy" not in fxq.quantize(model, batches, overrides={"0": "w8a8"}).summary()


def test_the_advice_in_a_warning_gains_what_it_says():
    model, [unseen, *seen] = ruined()
    with pytest.warns(fxq.AccuracyWarning, match=r"overrides=\{'0': 'float'\} gains") as caught:
        plain = fxq.quantize(model, seen, **UNREFINED)
    advised = fxq.quantize(model, seen, overrides={"0": "float"}, **UNREFINED)
    promised = float(re.search(r"gains ([\d.]+) dB", str(caught[0].message))[1])
    assert sqnr(model(unseen), advised(unseen)) - sqnr(model(unseen), plain(unseen)) == pytest.approx(promised, abs=4)


def test_predicted_noise_is_that_of_the_quantizer_acting_alone():
    model, batches = nn.Linear(64, 512), noise(8, 64)
    graph = fxq.quantize(model, batches, effort="fast").graph
    quantizer = graph.operations["linear"]["input"].quantizer
    predicted = predicted_noise(graph, list(batches_from(graph, batches)))[quantizer]
    assert -10 * torch.tensor(predicted).log10() == pytest.approx(
        sqnr(model(batches[0]), model(quantizer(batches[0]))), abs=4
    )


def test_a_layer_is_not_blamed_for_correcting_those_before_it():
    model, batches = mlp(16, 64, 8), [x + 3 for x in noise(16, 16, count=8)]
    quantized = fxq.quantize(model, batches, effort="fast", overrides={"0": "w3a8"}, passes=[])
    last = quantized.graph.operations["_2_linear"]["bias"].quantizer
    last.correction = (model(batches[0]) - quantized(batches[0])).mean(0).detach()
    first, second = fxq.analyze(quantized, batches).layers
    assert (first.name, second.name) == ("0", "2") and second.alone.sqnr > first.alone.sqnr + 10


def test_layers_are_ordered_by_the_users_metric():
    model, batches = mlp(16, 32, 32, 8), noise(16, 16)
    quantized = fxq.quantize(model, batches, effort="fast", overrides={"2": "w3a8"})

    def metric(candidate):
        return -float((candidate(batches[0]) - model(batches[0])).detach().abs().mean())

    worst, *others = fxq.analyze(quantized, batches, metric=metric).layers
    assert (
        worst.name == "2"
        and worst.drop == pytest.approx(-metric(quantized), rel=0.3)
        and worst.drop > 5 * others[0].drop
    )
