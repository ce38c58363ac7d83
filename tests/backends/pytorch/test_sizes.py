"""A converted model's file keeps to `max_size`, with its description."""

import pytest
import torch

import fxq
from fxq.planning.sizes import planned_bytes
from tests.support import mlp, noise, tiny_decoder


def with_unused_layers():
    return tiny_decoder("gpt2", add_cross_attention=True), list(torch.randint(100, (2, 2, 12)))


MODELS = [
    lambda: (mlp(256, 128, 128, 128, 256), noise(2, 256)),
    pytest.param(with_unused_layers, marks=pytest.mark.exhaustive),
]


@pytest.mark.filterwarnings("ignore::fxq.AccuracyWarning")
@pytest.mark.parametrize("make", MODELS)
def test_the_file_is_a_little_under_the_size(make, tmp_path):
    (model, batches), options = make(), {"target": "pytorch", "scheme": "w4", "effort": "fast"}
    limit = planned_bytes(fxq.quantize(model, batches, **options).graph) + 10_000
    fxq.quantize(model, batches, max_size=limit / 1e6, **options).export(path := tmp_path / "model.fxq")
    assert 0.9 * limit < path.stat().st_size <= limit
