"""Measuring the channels of tensors, for each feed."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fxq._support.distributed import concatenated, reduced
from fxq._support.progress import track
from fxq.execution.executor import Executor, Observers
from fxq.execution.feeds import Feed
from fxq.execution.sample import samples_in
from fxq.ir.graph import Graph
from fxq.ir.views import Variable
from fxq.passes.channels import Channels

_MOST_ROWS = 256
_MOST_SLABS = 16

# Each channel's lowest, highest, mean, mean square and share of values that are not zero; and the number of positions.
_Summary = tuple[Tensor, int]


class Profiler:
    """Profiles the variables that `choose` names in a graph, each with its channel axis.

    What it has observed in another run, of the graph or of the one that it is a copy of, it need not run again.
    """

    def __init__(self, choose: Callable[[Graph], Mapping[Variable, int]]) -> None:
        self._choose = choose
        self._seen: WeakKeyDictionary[Feed, dict[str, _Summary]] = WeakKeyDictionary()

    def observers(self, graph: Graph) -> Observers:
        """For a float run of a fresh capture."""
        self._seen.clear()
        return self._observers(self._choose(graph))

    def profile(self, graph: Graph, feeds: Sequence[Feed]) -> dict[Variable, Channels]:
        axes = self._choose(graph)
        names = {variable.name for variable in axes}
        unseen = [feed for feed in feeds if names - self._seen.get(feed, {}).keys()]
        Executor(graph).observe(track(unseen, "Profiling channels"), self._observers(axes))
        summaries = {variable: [self._seen[feed][variable.name] for feed in feeds] for variable in axes}
        totals = reduced(torch.tensor([sum(rows for _, rows in own) for own in summaries.values()])).tolist()
        found = {}
        for (variable, own), rows in zip(summaries.items(), totals, strict=True):
            lows, highs, means, squares, active = concatenated(torch.stack([figures for figures, _ in own])).unbind(1)
            variance = (squares.mean(0) - means.mean(0).square()).clamp(min=0)
            found[variable] = Channels(lows, highs, means.mean(0), variance, active.mean(0), max(1, rows) / len(lows))
        return found

    def _observers(self, axes: Mapping[Variable, int]) -> Observers:
        def observe(variable: Variable, values: Tensor, batch: Feed) -> None:
            for piece, start in batch.pieces.items():
                is_whole = samples_in(piece) == samples_in(batch)
                if is_whole or _leads_with_samples(values, axes[variable], samples_in(batch)):
                    own = values if is_whole else values[start : start + samples_in(piece)]
                    rows = piece.at(variable).rows(own, axes[variable])
                    self._seen.setdefault(piece, {})[variable.name] = _summary(rows)

        return {variable: functools.partial(observe, variable) for variable in axes}


def _leads_with_samples(values: Tensor, channel_axis: int, samples: int) -> bool:
    """Beyond doubt: a sequence that comes first may be as long as the batch is large."""
    sizes = values.movedim(channel_axis, -1).shape[:-1]
    return values.dim() > -channel_axis and sizes[0] == samples and samples not in sizes[1:]


def _summary(rows: Tensor) -> _Summary:
    if not len(rows):  # all padding, or an expert that no token chose
        return rows.new_zeros(5, rows.shape[1]), 0
    # A tall matrix reduces slowly unless its width suits the CPU's vectors, so slabs of it go first.
    slabs, some = rows.unflatten(0, (math.gcd(len(rows), _MOST_SLABS), -1)), rows[:: len(rows) // _MOST_ROWS | 1]
    return torch.stack(
        [slabs.amin(0).amin(0), slabs.amax(0).amax(0), some.mean(0), some.square().mean(0), some.sign().abs_().mean(0)]
    ), len(rows)
