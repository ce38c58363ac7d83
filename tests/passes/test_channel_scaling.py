"""Scaling input channels keeps the float result, and wins back what uneven ones cost."""

import pytest
import torch
from torch import nn

import fxq
from fxq.passes.channel_scaling import ChannelScaling
from fxq.planning.insertion import without_quantizers
from tests.support import Lambda, noise, sqnr

pytestmark = pytest.mark.filterwarnings("ignore::fxq.errors.AccuracyWarning")


def uneven(forward):
    """Two layers read a norm with a few loud channels, and have small weights for those."""
    model = Lambda(forward, norm=nn.RMSNorm(64), first=nn.Linear(64, 64), second=nn.Linear(64, 64))
    with torch.no_grad():
        model.norm.weight[3::16] *= 30
        for layer in (model.first, model.second):
            layer.weight[:, 3::16] /= 30
    return model


def gated(self, x):
    x = self.norm(x)
    return self.first(x) * self.second(x)


@pytest.mark.parametrize("scheme", ["w4", "w8a8-dynamic"])
def test_uneven_channels_are_evened_out(scheme):
    model, (fresh, *batches) = uneven(gated), noise(16, 64)
    options = {"target": "vllm", "scheme": scheme, "effort": "fast"}
    plain, scaled = (fxq.quantize(model, batches, passes=passes, **options) for passes in ([], ["channel-scaling"]))
    assert sqnr(model(fresh), without_quantizers(scaled.graph)(fresh)) > 100
    assert sqnr(model(fresh), scaled(fresh)) > sqnr(model(fresh), plain(fresh)) + 5


def test_a_tensor_with_another_reader_is_left_alone():
    model, batches = uneven(lambda self, x: self.first(x := self.norm(x)) * self.second(x) + x), noise(16, 64)
    quantized = fxq.quantize(model, batches, target="vllm", scheme="w4", effort="fast")
    (work := ChannelScaling()).observers(quantized.graph)
    assert not work.apply(quantized.graph, batches)
