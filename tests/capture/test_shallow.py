"""Capture works on a copy. However a model's code reaches its own parts, it must reach the copy's."""

import functools
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxq
from tests.support import Lambda, noise, sqnr


@pytest.mark.parametrize(
    "reach",
    [
        lambda model: model.body.forward,
        lambda model: functools.partial(nn.Sequential.forward, model.body),
        lambda model: lambda x: F.dropout(model.body[0](x), training=model.training),
        lambda model: types.SimpleNamespace(body=model.body),
    ],
)
def test_other_references_to_a_part_lead_to_its_copy_in_eval_mode(reach):
    model = Lambda(lambda m, x: getattr(m.run, "body", m.run)(x), body=nn.Sequential(nn.Linear(4, 4), nn.Dropout()))
    model.run, x = reach(model.train()), torch.randn(8, 4)
    graph = fxq.trace(model, x)
    assert graph(x).equal(model.body[0](x)) and "body.0.weight" in graph.variables


class Collector:
    def __init__(self, features):
        self.features = features

    def hook(self, module, inputs, output):
        self.features.append(output)


@pytest.mark.parametrize(
    "hook", [lambda features: lambda *call: features.append(call[2]), lambda features: Collector(features).hook]
)
def test_a_hook_fills_the_list_that_the_copy_reads(hook):
    model, (x, other) = (
        Lambda(lambda m, x: m.a(x) * m.features[-1], a=nn.Linear(4, 4), features=[]),
        noise(8, 4, count=2),
    )
    model.a.register_forward_hook(hook(model.features))
    expected, _ = model(x), model(other)
    assert fxq.trace(model, other)(x).equal(expected) and len(model.features) == 2


def test_layers_are_reached_inside_torch_cond():
    model = Lambda(lambda m, x: torch.cond(x.sum() > 0, lambda x: m.a(x), torch.neg, (x,)), a=nn.Linear(4, 4))
    graph = fxq.trace(model, x := torch.rand(8, 4))
    assert graph(x).equal(model.a(x)) and graph(-x).equal(x)


def test_a_module_that_merges_weights_in_eval_mode_keeps_its_own():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.data += self.training - mode
            return super().train(mode)

    model, x = Merging(4, 4), torch.randn(8, 4)
    weight, quantized = model.weight.clone(), fxq.quantize(model, [x], effort="fast")
    assert model.weight.equal(weight) and sqnr(model.eval()(x), quantized(x)) > 30


def test_recording_the_calls_of_parts_writes_to_nothing():
    model = Lambda(lambda m, x: m.head(m.table(x)), table=nn.Embedding(9, 8, max_norm=0.5), head=nn.Linear(8, 4))
    table = model.table.weight.clone()
    fxq.quantize(model, [torch.arange(9)], submodules=["head"], effort="fast")
    assert model.table.weight.equal(table)


def test_a_model_that_takes_pixels_is_captured_in_eval_mode():
    model = Lambda(lambda m, x: m.conv(x) * (1 + m.training), conv=nn.Conv2d(3, 4, 1)).train()
    frames = torch.randint(256, (4, 6, 6, 3), dtype=torch.uint8)
    quantized = fxq.quantize(model, [frames], pixels=(0, 1), effort="fast")
    assert sqnr(model.eval()(frames.permute(0, 3, 1, 2) / 255), quantized(frames)) > 30


def test_a_compiled_part_is_captured_as_it_is_written():
    model, batches = nn.Sequential(torch.compile(nn.Linear(4, 4), backend=pytest.fail)), noise(8, 4)
    assert sqnr(next(model[0].children())(batches[0]), fxq.quantize(model, batches, effort="fast")(batches[0])) > 30


def test_a_lazy_model_is_refused():
    with pytest.raises(fxq.FxqError, match=r"lazy.*Call it once"):
        fxq.quantize(nn.LazyLinear(4), noise(8, 4))


def test_offloaded_weights_are_refused_by_name():
    model = pytest.importorskip("accelerate").cpu_offload(nn.Sequential(nn.Linear(4, 4)), torch.device("cpu"))
    with pytest.raises(fxq.FxqError, match=r"device_map offloads 0\.weight"):
        fxq.quantize(model, noise(8, 4))
