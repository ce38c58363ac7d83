import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxq
from tests.support import Lambda, node_types, noise, run, sqnr

ALLOWED = torch.ones(6, 6, dtype=torch.bool).tril(-1)  # the first query attends to nothing
CALLS = {
    "plain": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, scale=0.9),
    "three axes": lambda q, k, v: F.scaled_dot_product_attention(q[:, 0], k[:, 0], v[:, 0]),
    "causal": lambda q, k, v: F.scaled_dot_product_attention(q[:, :, :4], k, v, is_causal=True),
    "grouped": lambda q, k, v: F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], enable_gqa=True),
    "boolean mask": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, ALLOWED),
    "dropout left on": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, ALLOWED, dropout_p=1e-12),
    "float mask": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, q[..., :6].masked_fill(~ALLOWED, -math.inf)),
}


@pytest.mark.parametrize("opset", [13, 21])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.sampled(3)
def test_attention_in_the_file_is_pytorchs(call, opset, path):
    def forward(m, x):
        heads = m.fc(x).reshape(-1, 6, 12, 8).transpose(1, 2)
        return CALLS[call](heads[:, :4], heads[:, 4:8], heads[:, 8:])

    batches = noise(3, 6, 16)
    quantized = fxq.quantize(Lambda(forward, fc=nn.Linear(16, 96)), batches, effort="fast")
    quantized.export(path, opset=opset)
    assert sqnr(quantized(batches[0]), run(path, batches[0])) > 80
    assert not node_types(path)["IsNaN"]


@pytest.mark.parametrize("opset", [13, 21])
@pytest.mark.parametrize("mask", [None, ALLOWED], ids=["unmasked", "masked"])
@pytest.mark.sampled(3)
def test_attention_over_channels_follows_a_dynamic_length(mask, opset, path):
    def forward(m, x):
        channels = m.fc(x).mT.unsqueeze(1)
        return F.scaled_dot_product_attention(channels, channels, channels, mask)

    batches = [*noise(3, 5, 16), *noise(3, 9, 16)]
    quantized = fxq.quantize(Lambda(forward, fc=nn.Linear(16, 6)), batches, effort="fast")
    quantized.export(path, opset=opset)
    unseen = torch.randn(2, 14, 16)
    assert sqnr(quantized(unseen), run(path, unseen)) > 80
