"""Measuring the channels of tensors."""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from fxq._support.distributed import concatenated, reduced
from fxq.calibration.statistics import Reduction, extremes
from fxq.execution.batches import Batch
from fxq.passes.channels import Channels

_MOST_ROWS = 32  # of each sample, for the moments
_GROUP, _FEWEST_GROUPS = 8, 4  # samples that share their extremes, unless there are few


class ChannelRecorder:
    """Gathers the `Channels` of one tensor."""

    def __init__(self) -> None:
        self._lows, self._highs = Reduction(torch.amin), Reduction(torch.amax)
        self._sums, self._norms, self._active = Reduction(torch.sum), Reduction(vector_norm), Reduction(torch.sum)
        self._positions = self._sampled = 0

    def add(self, axis: int, values: Tensor, batch: Batch) -> None:
        if not values.numel():  # as for an expert that no token chose
            return
        values = batch.by_sample(torch.atleast_2d((batch.refilled(values) if axis == -1 else values).movedim(axis, -1)))
        values = values.reshape(len(values), -1, values.shape[-1])
        lows, highs = extremes(values)
        self._lows.add(lows)
        self._highs.add(highs)
        some = values[:, :: values.shape[1] // _MOST_ROWS | 1]
        self._sums.add(some.sum((0, 1))[None])
        if some.is_cpu:  # it does not vectorize a norm down the columns
            norms, active = some.square().sum((0, 1)).sqrt_(), some.sign().abs_().sum((0, 1))
        else:
            norms, active = vector_norm(some, dim=(0, 1)), vector_norm(some, 0, dim=(0, 1))
        self._norms.add(norms[None])
        self._active.add(active[None])
        self._positions += values.shape[:2].numel()
        self._sampled += some.shape[:2].numel()

    def channels(self, width: int, device: torch.device) -> Channels:
        """Of all ranks."""
        ends, moments = torch.zeros(1, 2, width, device=device), torch.zeros(3, width, device=device)
        if self._positions:
            groups = max(self._lows.most_groups(_GROUP), min(_FEWEST_GROUPS, self._lows.most_groups(1)))
            ends = torch.stack([self._lows.result(groups), self._highs.result(groups)], 1)
            moments = torch.cat([self._sums.result(), self._norms.result().square(), self._active.result()])
        positions, sampled = reduced(torch.tensor([self._positions, self._sampled])).clamp(min=1).tolist()
        (lows, highs), (mean, squares, active) = concatenated(ends).unbind(1), reduced(moments) / sampled
        return Channels(lows, highs, mean, (squares - mean.square()).clamp(min=0), active, positions / len(lows))
