"""Seeded random networks through the defaults: the figure, the file, the converted model and the saved ones."""

import copy
import random

import pytest
import torch

import fxq
from tests.export.random_networks import Network, batch
from tests.support import run, sqnr

QUICK_SEEDS, SEEDS = 3, 45


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=() if seed < QUICK_SEEDS else pytest.mark.exhaustive) for seed in range(SEEDS)]
)
@torch.no_grad()
@pytest.mark.sampled(2)
def test_every_form_computes_what_was_reported(seed, path):
    torch.manual_seed(seed)
    rank, is_dynamic = 1 + seed % 3, seed % 2 == 0
    model, size = Network(random.Random(seed).choice, rank), 10 - rank
    batches = [batch(8, *[size] * rank) for _ in range(4)]
    before = copy.deepcopy((model.state_dict(), batches))
    axes = {"x": [0, *range(2, 2 + rank)], "tokens": list(range(1 + rank))} if is_dynamic else None

    quantized = fxq.quantize(model, batches, dynamic_shapes=axes)
    quantized.export(path)
    converted = quantized.convert()

    assert quantized.sqnr >= 10, model
    for fresh in (batch(12, *[size] * rank), batch(1, *[size + 2 * is_dynamic] * rank)):
        for wanted, simulated, *others in zip(
            model(*fresh), quantized(*fresh), run(path, fresh), converted(*fresh), strict=True
        ):
            expected = min(sqnr(wanted, simulated), 50)
            assert expected >= min(quantized.sqnr, 50) - 10, model
            assert all(min(sqnr(wanted, other), sqnr(simulated, other)) >= expected - 3 for other in others), model
    for form in (quantized, converted):
        form.save(path)
        torch.testing.assert_close(fxq.load(path)(*batches[0]), form(*batches[0]), rtol=0, atol=0)
    torch.testing.assert_close((model.state_dict(), batches), before, rtol=0, atol=0)
