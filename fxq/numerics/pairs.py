"""Keeping int8 weights clear of saturation.

Without VNNI, x86 multiplies uint8 by int8 with `vpmaddubsw`, which adds the products of two neighbouring inputs in 16
saturating bits. No input can overflow that while the two weights sum to at most 128 in magnitude. This costs far less
than the usual remedy of 7-bit weights, because two large weights are rarely neighbours.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq.numerics.formats import Format

LARGEST_PAIR = 128

_GAINS, _MOST_INPUTS = (1.0, 1.03, 32), 576  # from, to, and how many; for wider filters they are not worth the time


def kernel_rows(weight: Tensor) -> Tensor:
    """One row for each output channel, in the order in which kernels sum it: input channels last."""
    return weight.movedim(1, -1).flatten(1)


def from_kernel_rows(rows: Tensor, shape: torch.Size) -> Tensor:
    return rows.reshape(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def pair_sums(rows: Tensor) -> Tensor:
    even = F.pad(rows, (0, 1)) if rows.shape[1] % 2 else rows
    return even[:, 0::2] + even[:, 1::2]


def limit_pairs(codes: Tensor) -> Tensor:
    """`codes`, with any excess of a pair taken from both its weights."""
    rows = kernel_rows(codes)
    sums = pair_sums(rows)
    excess = sums - sums.clamp(-LARGEST_PAIR, LARGEST_PAIR)
    halves = torch.stack([(excess / 2).floor(), (excess / 2).ceil()], dim=2).flatten(1)
    return from_kernel_rows(rows - halves[:, : rows.shape[1]], codes.shape)


def unbiased_scale(weight: Tensor, scale: Tensor, format: Format) -> Tensor:
    """For each filter, a scale at most 3% above `scale` at which its rounding errors nearly cancel.

    Inputs have a mean after a ReLU, and resemble their neighbours, so the errors of a filter and of each of its kernels
    add up. This wins back about what the limit on pairs costs.
    """
    if weight[0].numel() > _MOST_INPUTS or format.power_of_two:
        return scale

    def noise(tried: Tensor) -> Tensor:
        errors = (weight / tried).round_().mul_(tried).sub_(weight).flatten(2)
        kernels = errors.sum(2)
        return errors.square_().sum((1, 2)) + kernels.square().sum(1) + kernels.sum(1).square()

    gains = torch.linspace(*_GAINS, device=weight.device)
    return scale * gains[torch.stack([noise(scale * gain) for gain in gains]).argmin(0)].view_as(scale)
