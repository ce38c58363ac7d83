"""For each block of a weight, the scale and zero point with the least weighted squared error."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from fxq.numerics.formats import Format, covering_scale, quantize, weight_scale

_SHARES = 8


class Fit(NamedTuple):
    scale: Tensor
    zero_point: Tensor
    error: Tensor


def fit_blocks(blocks: Tensor, format: Format, importance: Tensor) -> Fit:
    """Each column of the matrices in `blocks` is a block, and `importance` has a row for each matrix.

    A few scales are tried from each start. Each gives codes, to which the scale is then fitted by least squares.
    """
    starts, zero_points = _starts(format, blocks.amin(1, keepdim=True), blocks.amax(1, keepdim=True))
    shares = torch.linspace(*format.element.scale_span, _SHARES, device=blocks.device)
    tried = weight_scale(format, shares.view(-1, 1, 1, 1, 1) * starts)
    steps = quantize(blocks, tried, zero_points, format).sub_(zero_points)
    products, squares = importance @ (steps * blocks), importance @ steps.square_()
    # Where a format has few scales, the fitted one may round to a worse one.
    scales = torch.stack([tried, weight_scale(format, (products / squares).where(squares > 0, tried))])
    errors, best = (scales * (scales * squares - 2 * products)).flatten(0, 2).min(0, keepdim=True)
    scale, zero_point = (part.expand_as(scales).flatten(0, 2).gather(0, best)[0] for part in (scales, zero_points))
    return Fit(scale, zero_point, errors[0] + importance @ blocks.square())


def _starts(format: Format, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Scales that cover the range: of both signs, or with the zero points on either side of the exact one."""
    if format.signed_scale:
        positive = dataclasses.replace(format, signed_scale=False)
        scales = torch.stack([covering_scale(positive, low, high), -covering_scale(positive, -high, -low)])
    else:
        scales = covering_scale(format, low, high)[None]
    if format.symmetric:
        return scales, torch.zeros_like(scales)
    exact = (low.clamp(max=0).abs() / scales).nan_to_num_(0.0).clamp_(max=format.highest)
    return scales.expand(2, -1, -1, -1), torch.cat([exact.floor(), exact.ceil()])
