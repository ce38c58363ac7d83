"""What is remembered of a tensor's values. Recording it takes few kernels, and the host never waits for them."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fxq._support.distributed import is_merging, reduced
from fxq.execution.meter import sampling_step

# A bin is the leading 16 bits of a float32: 128 to an octave. No range is needed beforehand, and histograms simply add.
_BINS = 1 << 16
_MOST_COUNTED = 1 << 18

_SLOTS = 32
_MOST_WAITING, _MOST_WAITING_VALUES = 64, 1 << 18
_MOST_SLABS = 16


@dataclass(frozen=True)
class Statistics:
    """The extremes of a tensor, which include zero, and perhaps a histogram of a sample of it. All on the CPU."""

    low: Tensor
    high: Tensor
    counts: Tensor | None
    has_values: bool

    def __add__(self, other: "Statistics") -> "Statistics":
        counts = None if self.counts is None or other.counts is None else self.counts + other.counts
        low, high = self.low.minimum(other.low), self.high.maximum(other.high)
        return Statistics(low, high, counts, self.has_values or other.has_values)

    def within(self, low: float, high: float) -> "Statistics":
        """As if the values had been clamped."""
        return dataclasses.replace(self, low=self.low.clamp(min=low).clamp(max=0), high=self.high.clamp(max=high))

    def of_all_ranks(self) -> "Statistics":
        if not is_merging():
            return self
        below, high, has_values = reduced(torch.tensor([-self.low, self.high, self.has_values]), "MAX")
        return Statistics(-below, high, None if self.counts is None else reduced(self.counts), bool(has_values))

    def histogram(self) -> tuple[Tensor, Tensor]:
        """Ascending values and their counts. Exact zeros are left out: every grid holds them."""
        assert self.counts is not None
        positive = torch.arange(_BINS // 2, dtype=torch.int32)
        sizes = ((positive << 16) | (1 << 15)).view(torch.float32).nan_to_num(math.inf, math.inf)
        above, below = self.counts.view(2, -1).where(sizes >= torch.finfo(torch.float32).tiny, 0)
        return torch.cat([-sizes.flip(0), sizes]).clamp(self.low, self.high), torch.cat([below.flip(0), above]).float()


class Recorder:
    """Gathers the `Statistics` of one tensor.

    Attributes:
        latest: the lowest and the highest value of each sample of the last batch.
    """

    def __init__(self, device: torch.device, *, histogram: bool) -> None:
        self._zero, self._one = torch.zeros(1, device=device), torch.ones(1, dtype=torch.int64, device=device)
        self._lows, self._highs = Reduction(torch.amin), Reduction(torch.amax)
        self._counts = self._one.new_zeros(_BINS) if histogram else None
        self.latest = self._zero, self._zero

    def update(self, values: Tensor) -> None:
        """The first axis of `values` runs over the samples."""
        self.latest = self._zero, self._zero
        if not values.numel():
            return
        in_memory_order = sorted(range(1, values.dim()), key=values.stride, reverse=True)
        rows = values.permute(0, *in_memory_order).reshape(len(values), -1)
        self.latest = low, high = extremes(rows)
        self._lows.add(low)
        self._highs.add(high)
        if self._counts is not None:
            step = sampling_step(rows.numel(), _MOST_COUNTED)
            bins = (rows.flatten()[::step].view(torch.int32) >> 16).bitwise_and_(_BINS - 1)
            self._counts.index_add_(0, bins, self._one.expand(len(bins)), alpha=step)

    def statistics(self) -> Statistics:
        ends = [self._lows.result(), self._highs.result()] if self._lows.count else []
        low, high = torch.cat([self._zero, *ends]).cpu().aminmax()
        return Statistics(low, high, None if self._counts is None else self._counts.cpu(), bool(ends))


class Reduction:
    """Reduces rows in bounded memory. They wait until many can go at once, as each step costs a kernel.

    Args:
        reduce: an associative reduction, such as `torch.amax`.

    Attributes:
        count: the rows so far.
    """

    def __init__(self, reduce: Callable[..., Tensor]) -> None:
        self._reduce, self._parts, self._waiting, self.count = reduce, list[Tensor](), 0, 0

    def add(self, rows: Tensor) -> None:
        # On the CPU, many small tensors that outlive the large ones around them would fragment the heap.
        self._parts = [torch.cat([*self._parts, rows])] if rows.is_cpu else [*self._parts, rows]
        self._waiting, self.count = self._waiting + rows.numel(), self.count + len(rows)
        if self.count > _SLOTS and (len(self._parts) > _MOST_WAITING or self._waiting > _MOST_WAITING_VALUES):
            rows = torch.cat(self._parts)
            rounds = len(rows) // _SLOTS
            slots = self._reduce(rows[: rounds * _SLOTS].unflatten(0, (rounds, _SLOTS)), dim=0)
            self._parts, self._waiting = [slots, rows[rounds * _SLOTS :].clone()], 0

    def result(self, groups: int = 1) -> Tensor:
        """A row for each group, among which the rows are dealt in turn. There are at most `most_groups`."""
        rows = torch.cat(self._parts)
        return torch.stack([self._reduce(rows[group::groups], dim=0) for group in range(groups)])

    def most_groups(self, size: int) -> int:
        """How many equal groups of at least `size` rows can be told apart, or else 1."""
        return min(_SLOTS, 1 << max(1, self.count // size).bit_length() - 1)


def extremes(values: Tensor) -> tuple[Tensor, Tensor]:
    """The lowest and the highest along axis 1."""
    if not values.is_cpu:
        return values.aminmax(dim=1)
    # The CPU does not vectorize `aminmax` along an axis, nor a tall matrix of an odd width, so slabs of it go first.
    if values.dim() > 2 and values.stride(2) == 1:
        slabs = values.unflatten(1, (math.gcd(values.shape[1], _MOST_SLABS), -1))
        return slabs.amin(1).amin(1), slabs.amax(1).amax(1)
    return values.amin(1), values.amax(1)
