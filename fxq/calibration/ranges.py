"""Choosing a range: each method is a function of the statistics alone."""

from collections.abc import Callable

import torch
from torch import Tensor

from fxq.calibration.statistics import Statistics
from fxq.numerics.formats import Format, fake_quantize, scale_and_zero_point

Range = tuple[Tensor, Tensor]

_CLIPPED_SHARE = 1e-5


def minmax(statistics: Statistics, format: Format) -> Range:
    return statistics.low, statistics.high


def percentile(statistics: Statistics, format: Format) -> Range:
    """From the 0.001st to the 99.999th percentile of the values that are not zero."""
    return _between_quantiles(*statistics.histogram(), _CLIPPED_SHARE)


def mse(statistics: Statistics, format: Format) -> Range:
    """The range with the least squared error, of rounding and clipping together."""
    values, counts = (tensor.double() for tensor in statistics.histogram())
    shares = torch.logspace(0, -6, 73, base=2)
    low, high = (
        end.flatten() for end in torch.meshgrid(statistics.low * shares, statistics.high * shares, indexing="ij")
    )
    scale, zero_point = (tensor.double() for tensor in scale_and_zero_point(format, low, high))
    moments = [_cumulative(counts * values**power) for power in range(3)]

    def sums(start: Tensor | None, end: Tensor | None) -> list[Tensor]:
        first = 0 if start is None else torch.searchsorted(values, start)
        last = -1 if end is None else torch.searchsorted(values, end)
        return [moment[last] - moment[first] for moment in moments]

    def error_against(level: Tensor | float, start: Tensor | None, end: Tensor | None) -> Tensor:
        count, total, squares = sums(start, end)
        return squares - 2 * level * total + level**2 * count

    # Values round to the first level, to zero, to the last level, or else with an error that is taken as uniform.
    first, last, half = (format.lowest - zero_point) * scale, (format.highest - zero_point) * scale, scale / 2
    below, above = torch.maximum(first, -half), torch.minimum(last, half)
    error = error_against(first, None, first) + error_against(0.0, below, above) + error_against(last, last, None)
    best = (error + (sums(first, below)[0] + sums(above, last)[0]) * scale**2 / 12).argmin().unsqueeze(0)
    return low[best].squeeze(0), high[best].squeeze(0)


def kl(statistics: Statistics, format: Format) -> Range:
    """The threshold at which the quantized distribution is nearest the clipped one (Migacz, GTC 2017)."""
    values, counts = statistics.histogram()
    levels, parts = min(2**format.bits, 1024), 8
    # The divergence ignores how far clipped values move, so it may not cut deeper than a thousandth of them.
    least = torch.stack(_between_quantiles(values, counts, 1e-3)).abs().amax()
    peak, way = torch.maximum(-statistics.low, statistics.high), torch.linspace(0, 1, 64)
    thresholds = peak ** (1 - way) * least**way
    low, high = statistics.low.maximum(-thresholds), statistics.high.minimum(thresholds)
    edges = low[:, None].lerp(high[:, None], torch.linspace(0, 1, levels * parts + 1))
    below = _cumulative(counts)[torch.searchsorted(values, edges, right=True)]
    inside = below.diff().unflatten(1, (levels, parts))
    clipped = inside.clone()
    clipped[:, 0, 0] += below[:, 0]
    clipped[:, -1, -1] += counts.sum() - below[:, -1]
    occupied = clipped > 0
    coarse = occupied * inside.sum(2, keepdim=True) / occupied.sum(2, keepdim=True).clamp(min=1)
    p, q = (t.flatten(1) / t.sum((1, 2)).clamp(min=1)[:, None] for t in (clipped, coarse))
    best = torch.xlogy(p, p / q.clamp(min=1e-12)).sum(1).argmin().unsqueeze(0)
    return low[best].squeeze(0), high[best].squeeze(0)


METHODS: dict[str, Callable[[Statistics, Format], Range]] = {
    method.__name__: method for method in (minmax, percentile, mse, kl)
}


def weight_range(rows: Tensor, format: Format, *, clip: bool, importance: Tensor | float = 1.0) -> Range:
    """The range of each row: its extremes or, with `clip`, the share of them with the least weighted squared error."""
    low, high = rows.amin(1, keepdim=True), rows.amax(1, keepdim=True)
    if not clip or format.bits >= 8:  # from 8 bits on, clipping a few thousand values gains nothing
        return low, high
    shares = torch.linspace(
        1, 0.3 if format.block is None else 0.7, 15 if format.block is None else 7, device=rows.device
    )
    grids = (scale_and_zero_point(format, low * share, high * share) for share in shares)
    errors = [fake_quantize(rows, *grid, format).sub_(rows).square_().mul_(importance).sum(1) for grid in grids]
    best = torch.stack(errors).argmin(0)
    return low * shares[best, None], high * shares[best, None]


def _cumulative(amounts: Tensor) -> Tensor:
    return torch.cat([amounts.new_zeros(1), amounts.cumsum(0, dtype=torch.float64)])


def _between_quantiles(values: Tensor, counts: Tensor, share: float) -> Range:
    below = _cumulative(counts)[1:]
    ends = values[torch.searchsorted(below, torch.stack([below[-1] * share, below[-1] * (1 - share)]))]
    return ends[0], ends[1]
