"""Improving a rounded matrix further: in turn, its block scales by least squares, and each code by itself.

Error feedback settles every code once, before it knows the later ones, and takes the scales as given.
"""

import torch
from torch import Tensor

from fxq.numerics.quantizers import WeightQuantizer, in_half_precision

_ROUNDS = 2
_PANEL = 64
_MOST_VALUES_AT_ONCE = 1 << 23
_RIDGE = 1e-4


def may_descend(quantizer: WeightQuantizer, width: int) -> bool:
    block = quantizer.format.block
    return block is not None and not width % block and not quantizer.format.power_of_two


def descend(quantizer: WeightQuantizer, codes: Tensor, wanted: Tensor, moments: Tensor) -> Tensor:
    """Sets the scales, and returns the codes. `moments` are the damped ones of the layer's input."""
    format, zero_points = quantizer.format, quantizer.grid()[1]
    steps, bounds = codes - zero_points, (format.lowest - zero_points, format.highest - zero_points)
    rows = max(1, _MOST_VALUES_AT_ONCE // (quantizer.scale.shape[1] * len(moments)))
    for _ in range(_ROUNDS):
        parts = zip(*(own.split(rows) for own in (steps, wanted, quantizer.scale)), strict=True)
        quantizer.scale = in_half_precision(torch.cat([_best_scales(moments, *part) for part in parts]))
        steps = _better_steps(steps, wanted, quantizer.grid()[0], bounds, moments)
    return steps + zero_points


def _best_scales(moments: Tensor, steps: Tensor, wanted: Tensor, scales: Tensor) -> Tensor:
    blocks = steps.unflatten(1, (scales.shape[1], -1))
    weighted = torch.einsum("ngb,gbk->ngk", blocks, moments.unflatten(0, blocks.shape[1:]))
    products = torch.einsum("nghb,nhb->ngh", weighted.unflatten(2, blocks.shape[1:]), blocks)
    ridge = _RIDGE * products.diagonal(dim1=1, dim2=2) + torch.finfo(torch.float32).tiny ** 0.5
    found, failed = torch.linalg.solve_ex(
        products + ridge.diag_embed(), torch.einsum("ngk,nk->ng", weighted, wanted) + ridge * scales
    )
    return found.where((failed == 0)[:, None] & found.isfinite() & (found > scales / 4), scales)


def _better_steps(
    steps: Tensor, wanted: Tensor, scales: Tensor, bounds: tuple[Tensor, Tensor], moments: Tensor
) -> Tensor:
    steps, wanted, scales, lowest, highest = (own.T.contiguous() for own in (steps, wanted, scales, *bounds))
    errors, shares = wanted - steps * scales, moments / moments.diagonal()[:, None]
    for start in range(0, len(steps), _PANEL):
        pulls = shares[start : start + _PANEL] @ errors
        moves = torch.zeros_like(pulls)
        for offset, pull in enumerate(pulls):
            index = start + offset
            pull = torch.addmv(pull, moves[:offset].T, shares[index, start:index], alpha=-1)
            best = pull.div_(scales[index]).add_(steps[index]).round_().clamp_(lowest[index], highest[index])
            torch.mul(best - steps[index], scales[index], out=moves[offset])
            steps[index] = best
        errors[start : start + _PANEL] -= moves
    return steps.T
