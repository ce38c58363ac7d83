"""Keeping int8 weights clear of saturation.

Without VNNI, x86 multiplies uint8 by int8 with `vpmaddubsw`, which adds the products of two neighbouring inputs in 16
saturating bits. No input can overflow that while the two weights sum to at most 128 in magnitude. This costs far less
than the usual remedy of 7-bit weights, because two large weights are rarely neighbours.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

LARGEST_PAIR = 128

_GAINS = 1.0, 1.03, 32  # from, to, and how many
_MOST_ROUNDINGS = 20_000  # a budget of time for each filter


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


def is_quick_to_search(shape: Sequence[int]) -> bool:
    return math.prod(shape[1:]) * _GAINS[2] <= _MOST_ROUNDINGS


def unbiased_scale(weight: Tensor, scale: Tensor) -> Tensor:
    """For each filter, a scale at most 3% above `scale` at which its rounding errors nearly cancel.

    Inputs have a mean after a ReLU, and resemble their neighbours, so the errors of a filter and of each of its kernels
    add up. This wins back about what the limit on pairs costs.
    """

    def noise(tried: Tensor) -> Tensor:
        errors = (weight / tried).round_().mul_(tried).sub_(weight).flatten(2)
        kernels = errors.sum(2)
        return errors.square_().sum((1, 2)) + kernels.square().sum(1) + kernels.sum(1).square()

    gains = torch.linspace(*_GAINS, device=weight.device)
    return scale * gains[torch.stack([noise(scale * gain) for gain in gains]).argmin(0)].view_as(scale)
