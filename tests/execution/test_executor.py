import pytest
import torch
from torch import nn

import fxq
from fxq.execution import executor
from fxq.execution.feeds import Feed
from tests.support import Lambda, noise, sqnr


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(512, 130), (2, 512, 70), (2, 5, 512, 13)])
def test_large_linear_layers_run_true_in_float_and_quantized(shape, bias, monkeypatch):
    monkeypatch.setattr(executor, "_PREFERS_CONVOLUTION", True)
    model = Lambda(lambda self, x: self.linear(x.mT), linear=nn.Linear(512, 520, bias=bias))
    batches = noise(*shape, count=2)
    quantized, feed = fxq.quantize(model, batches, effort="fast"), Feed((batches[0],), None)
    assert sqnr(model(batches[0]), executor.Executor(quantized.graph)(feed)) > 100
    assert torch.equal(quantized(batches[0]), executor.Executor(quantized.graph, quantized=True)(feed)[0])
