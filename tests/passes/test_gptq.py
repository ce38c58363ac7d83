import pytest
import torch
from torch import nn

import fxq
from fxq import Format, Scheme
from fxq.ir.layers import all_layers
from fxq.passes import gptq
from tests.support import sqnr

pytestmark = pytest.mark.filterwarnings("ignore::fxq.AccuracyWarning")


def rounded(model, batches, block, passes):
    scheme = Scheme(Format(4, granularity=block), edge_bits=4)
    return fxq.quantize(model, batches, scheme=scheme, effort="fast", passes=passes)


@pytest.mark.parametrize(("inputs", "block"), [(200, 32), (130, 64), (40, 64)])
def test_blocks_keep_their_scales_in_ragged_layers_that_are_cut(inputs, block, monkeypatch):
    monkeypatch.setattr(gptq, "_PRODUCTS_TO_FACTOR", 70**3)
    model, loudness = nn.Linear(inputs, 24), torch.logspace(-1, 1, 7)[torch.randperm(7)].repeat_interleave(32)[:inputs]
    with torch.no_grad():  # so that a scale in the wrong block would be far off
        model.weight.div_(loudness)
        model.weight[3] = 0
    x, *batches = (torch.randn(4, 256, 8) @ torch.randn(8, inputs) + 0.3 * torch.randn(4, 256, inputs)) * loudness
    nearest, refined = (rounded(model, batches, block, passes) for passes in ([], ["gptq"]))
    assert sqnr(model(x), refined(x)) > sqnr(model(x), nearest(x)) + 3
    [layer] = all_layers(refined.graph)
    scale = layer.weight_quantizer.scale
    assert scale.half().float().equal(scale) and scale.all()
    assert not layer.weight_quantizer(layer.weight.value)[3].any()
