"""An exponential tail, fitted to the largest values of a tensor."""

from dataclasses import dataclass
from statistics import NormalDist

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq._support.distributed import concatenated, reduced
from fxq.execution.batches import Batch

_FEWEST_FITTED, _MOST_FITTED_SHARE = 16, 1 / 32  # values of a tail


@dataclass(frozen=True)
class Tail:
    """One side of a tensor, in distances from zero. Beyond `start`, there are `share` of its values."""

    start: float = 0.0
    spread: float = 1.0
    share: float = 0.0
    record: float = 0.0

    def lost(self, ends: Tensor) -> Tensor:
        """The share of its power about `start` that is lost at `ends`, apart from what the data has shown."""
        return ((self.start - ends.clamp(min=self.record)) / self.spread).exp() * bool(self.share)

    def noise(self, ends: Tensor) -> Tensor:
        """The mean squared error that this adds to the whole tensor."""
        return 2 * self.spread**2 * self.share * self.lost(ends)


class TailFit:
    """Observes a tensor whose channels lie along `axis`.

    Args:
        run: how many values it will observe.
        seen: how many calibration saw. Their record is among those observed.
    """

    def __init__(self, channels: int, axis: int, run: float, seen: float) -> None:
        # Balancing lines up the records of all channels, so a tail must reach below those.
        self._length = max(_FEWEST_FITTED, min(2 * channels, int(_MOST_FITTED_SHARE * run)))
        self._axis, self._run, self._seen = axis, run, seen
        self._largest: list[Tensor] = []  # by sample and side
        self._records = torch.zeros(2, channels)

    def __call__(self, values: Tensor, batch: Batch) -> None:
        values = batch.by_sample(torch.atleast_2d(batch.without_padding(values).movedim(self._axis, -1)))
        sides = torch.stack([-values, values], 1)
        # Zeros make all rows as long, and belong to no tail.
        self._largest.append(F.pad(sides.flatten(2), (0, self._length)).topk(self._length).values.cpu())
        if values.numel() and values.shape[-1] == self._records.shape[1]:
            self._records = self._records.maximum(sides.transpose(0, 1).flatten(1, -2).amax(1).cpu())

    def tails(self, floor: float, ceiling: float) -> tuple[Tail, Tail]:
        """Below zero and above, on all ranks. Values beyond the two bounds make no difference.

        Channels at different levels make all values look like a long tail, and one loud sample makes the samples' peaks
        look like one. A true one shows in both.
        """
        sides = concatenated(torch.cat(self._largest)).unbind(1), reduced(self._records, "MAX"), (-floor, ceiling)
        below, above = (
            min(
                self._fitted(largest, self._length, records, bound),
                self._fitted(largest[:, :1], min(self._length, len(largest) // 2 + 1), records, bound),
                key=lambda tail: tail.spread if tail.share else 0,
            )
            for largest, records, bound in zip(*sides, strict=True)
        )
        return below, above

    def _fitted(self, largest: Tensor, length: int, records: Tensor, bound: float) -> Tail:
        tail = largest.flatten().topk(length).values
        record, start = float(tail[0]), float(tail[-1])
        if 4 * length > self._run or not 0 < start < record < bound:
            return Tail()
        # A tail that reaches further than a normal one, such as a log-normal one, also spreads more the further out it
        # is. One loud sample is no sign of that: its own values thin out as normal ones do.
        reach, loud_channels = record / start, max(1, int((records >= start).sum())) / len(records)
        run, seen = self._run * loud_channels, self._seen * loud_channels
        against_normal = reach * _quantile(length / run) / _quantile(1 / 2 / seen) if 2 * length < run else 1
        of_one_sample = (int((largest >= start).sum(1).amax()) - 1) / length
        growth = max(1, against_normal) ** (1 - of_one_sample) / reach**of_one_sample
        return Tail(start, float((tail[:-1] - start).mean()) * growth, length / self._seen, record)


def _quantile(share: float) -> float:
    """What this share of normal values lie beyond."""
    return -NormalDist().inv_cdf(share)
