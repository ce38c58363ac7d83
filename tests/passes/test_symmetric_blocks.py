import torch

from fxq.numerics.formats import Format
from fxq.numerics.quantizers import WeightQuantizer
from fxq.passes.symmetric_blocks import fit_symmetric
from tests.support import sqnr


def centred(weight):
    quantizer = WeightQuantizer(Format(4, granularity=32), weight.shape, 0)
    return quantizer if fit_symmetric(quantizer, quantizer.grouped(weight), torch.ones(32)) else None


def test_gaussian_blocks_need_only_the_two_middle_zero_points():
    quantizer = centred(weight := torch.randn(64, 128))
    assert quantizer.zero_point.unique().tolist() == [7, 8]
    assert sqnr(weight, quantizer(weight)) > 19.4  # the best uniform grid of 16 levels for the whole distribution


def test_lopsided_blocks_keep_their_zero_points():
    assert centred(torch.randn(64, 128) + 1) is None
