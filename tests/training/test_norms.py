"""What trainers do to BatchNorms: reset their statistics, and swap them for others."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn

import fxq
from tests.support import Lambda, images, sqnr, uneven


def residual():
    """The second norm's output is quantized, for the addition."""
    layers = {name: nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), uneven(nn.BatchNorm2d(3))) for name in "ab"}
    return Lambda(lambda m, x: m.c((x := m.a(x).relu()) + m.b(x)), c=nn.Conv2d(3, 4, 1), **layers)


@pytest.mark.parametrize("batch_norm", ["frozen", "updated"])
def test_update_bn_keeps_the_accuracy(batch_norm):
    update_bn(batches := images(8), model := residual())
    averaged = AveragedModel(fxq.prepare_qat(model, batches, batch_norm=batch_norm))
    before = sqnr(model(batches[0]), averaged.eval()(batches[0]))
    update_bn(batches, averaged)
    assert sqnr(model(batches[0]), averaged(batches[0])) > before - 2 > 25


def test_a_swapped_norm_stays_frozen_and_keeps_its_quantizer():
    trainable = fxq.prepare_qat(residual(), batches := images(), effort="fast").configure("a", batch_norm="updated")
    swapped = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(trainable))
    assert isinstance(swapped.model.b[1], nn.SyncBatchNorm)
    for model in (trainable, swapped):
        update_bn([batch + 1 for batch in batches], model)
    torch.testing.assert_close(swapped.state_dict(), trainable.state_dict())
    assert swapped.eval()(batches[0]).equal(trainable.eval()(batches[0]))
    assert swapped.train().configure(batch_norm="updated").model.b[1].training


def test_a_swap_that_would_lose_a_quantizer_is_refused():
    trainable = fxq.prepare_qat(residual(), images(), effort="fast")
    with pytest.raises(fxq.FxqError, match=r"swap b\.1 for a GroupNorm.*before prepare_qat"):
        trainable.model.b.add_module("1", nn.GroupNorm(1, 3))
