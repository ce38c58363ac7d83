import torch

from fxq.numerics.formats import Format, fake_quantize
from fxq.passes.symmetric_blocks import fit_symmetric, suits_symmetric
from tests.support import sqnr

FORMAT, EVEN = Format(4, granularity=32), torch.ones(4, 1, 32)


def test_gaussian_blocks_need_only_the_two_middle_zero_points():
    blocks = torch.randn(4, 32, 64)
    assert suits_symmetric(blocks, FORMAT, EVEN)
    scale, zero_point, _ = fit_symmetric(blocks, FORMAT, EVEN)
    assert zero_point.unique().tolist() == [7, 8]
    # The best uniform grid of 16 levels for the whole distribution gives 19.4 dB.
    assert sqnr(blocks, fake_quantize(blocks, scale, zero_point, FORMAT)) > 21


def test_lopsided_blocks_keep_their_zero_points():
    assert not suits_symmetric(torch.randn(4, 32, 64) + 1, FORMAT, EVEN)
