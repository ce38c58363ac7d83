"""Keeping int8 weights clear of saturation.

Without VNNI, x86 multiplies uint8 by int8 with `vpmaddubsw`, which adds the products of two neighbouring inputs in 16
saturating bits. No input can overflow that while the two weights sum to at most 128 in magnitude. This costs far less
than the usual remedy of 7-bit weights, because two large weights are rarely neighbours.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

LARGEST_PAIR = 128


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
