"""What is remembered of a tensor's values. It has a fixed size, stays on the device, and is never read by the host."""

import copy
import math

import torch
from torch import Tensor

from fxq._support.distributed import is_merging, reduced
from fxq.execution.meter import sampling_step

# A bin is the leading 16 bits of a float32: 128 to an octave. No range is needed beforehand, and histograms simply add.
_DROPPED_BITS = 16
_BINS = 1 << (32 - _DROPPED_BITS)
_MOST_COUNTED = 1 << 18


class Statistics:
    """The extremes of a tensor and, if asked for, a histogram of a sample of its values."""

    def __init__(self, device: torch.device, *, histogram: bool) -> None:
        self.low = torch.zeros((), device=device)
        self.high = torch.zeros((), device=device)
        self.finite_batches = torch.zeros((), dtype=torch.int64, device=device)  # before the first that was not
        self.has_values = False
        self._counts = torch.zeros(_BINS, device=device) if histogram else None

    def update(self, values: Tensor) -> None:
        if values.numel():
            values, self.has_values = in_memory_order(values), True
            low, high = values.aminmax()
            self.low, self.high = torch.minimum(self.low, low), torch.maximum(self.high, high)
            if self._counts is not None:
                step = sampling_step(len(values), _MOST_COUNTED)
                bins = (values[::step].view(torch.int32) >> _DROPPED_BITS).add_(_BINS // 2)
                weights = values.new_full((), step).expand(len(bins))
                self._counts += torch.zeros_like(self._counts).scatter_add_(0, bins.long(), weights)
        self.finite_batches += (self.high - self.low).isfinite()

    def __add__(self, other: "Statistics") -> "Statistics":
        both = copy.copy(self)
        both.low, both.high = torch.minimum(self.low, other.low), torch.maximum(self.high, other.high)
        both._counts = None if self._counts is None or other._counts is None else self._counts + other._counts
        return both

    def within(self, low: Tensor | float, high: Tensor | float) -> "Statistics":
        """As if the values had been clamped."""
        clamped = copy.copy(self)
        clamped.low = self.low.clamp(min=low.amin() if isinstance(low, Tensor) else low).clamp(max=0)
        clamped.high = self.high.clamp(max=high)
        return clamped

    def merge_ranks(self) -> None:
        if is_merging():
            self.has_values = bool(reduced(torch.tensor(int(self.has_values)), "MAX"))
            self.low, self.high = reduced(torch.stack([self.low, -self.high]), "MIN") * self.low.new_tensor([1, -1])
            self._counts = None if self._counts is None else reduced(self._counts)

    def histogram(self) -> tuple[Tensor, Tensor]:
        """Ascending values and their counts. Exact zeros are left out: every grid holds them."""
        assert self._counts is not None
        codes = torch.arange(-_BINS // 2, _BINS // 2, dtype=torch.int32, device=self._counts.device)
        centres = ((codes << _DROPPED_BITS) | (1 << (_DROPPED_BITS - 1))).view(torch.float32)
        counts = self._counts.where(centres.abs() >= torch.finfo(torch.float32).tiny, 0)
        centres, counts = (torch.cat([t[: _BINS // 2].flip(0), t[_BINS // 2 :]]) for t in (centres, counts))
        return centres.where(centres.isfinite(), codes.sign() * math.inf).clamp(self.low, self.high), counts


def in_memory_order(values: Tensor) -> Tensor:
    """All elements in one axis, without a copy where the layout allows."""
    return values.permute(sorted(range(values.dim()), key=values.stride, reverse=True)).reshape(-1)
