"""Measuring the channels of tensors, for each feed."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fxq._support.distributed import concatenated, reduced
from fxq._support.progress import track
from fxq.calibration.feeds import Feed
from fxq.calibration.running import Runner, Watcher
from fxq.calibration.sample import samples_in
from fxq.ir.graph import Graph
from fxq.ir.views import Variable
from fxq.refine.channels import Channels, channel_rows

_MOST_ROWS = 256
_MOST_SLABS = 16

# Each channel's lowest, highest, mean and mean square; and the number of positions.
_Summary = tuple[Tensor, int]


class Profiler:
    """Profiles the variables that `choose` names in a graph, each with its channel axis.

    What it has watched in another step's float pass, it need not run again. The graph must not change in between.
    """

    def __init__(self, choose: Callable[[Graph], Mapping[Variable, int]]) -> None:
        self._choose = choose
        self._graph: Graph | None = None
        self._seen: WeakKeyDictionary[Feed, dict[Variable, _Summary]] = WeakKeyDictionary()

    def watchers(self, graph: Graph, pieces: Mapping[Feed, int]) -> dict[Variable, Watcher]:
        """For a float pass over one batch. `pieces` are the parts of it to remember, each with its first sample."""

        def watch(variable: Variable, axis: int, values: Tensor, batch: Feed) -> None:
            for piece, start in pieces.items():
                is_whole = samples_in(piece) == samples_in(batch)
                if is_whole or _leads_with_samples(values, axis, samples_in(batch)):
                    own = values if is_whole else values[start : start + samples_in(piece)]
                    self._seen.setdefault(piece, {})[variable] = _summary(channel_rows(own, axis, piece))

        return {variable: functools.partial(watch, variable, axis) for variable, axis in self._axes_in(graph).items()}

    def profile(self, graph: Graph, feeds: Sequence[Feed]) -> dict[Variable, Channels]:
        variables, run = self._axes_in(graph).keys(), Runner(graph)
        for feed in track([f for f in feeds if variables - self._seen.get(f, {}).keys()], "Profiling channels"):
            run(feed, self.watchers(graph, {feed: 0}))
        summaries = {variable: [self._seen[feed][variable] for feed in feeds] for variable in variables}
        totals = reduced(torch.tensor([sum(rows for _, rows in own) for own in summaries.values()])).tolist()
        found = {}
        for (variable, own), rows in zip(summaries.items(), totals, strict=True):
            lows, highs, means, squares = concatenated(torch.stack([figures for figures, _ in own])).unbind(1)
            variance = (squares.mean(0) - means.mean(0).square()).clamp(min=0)
            found[variable] = Channels(lows, highs, variance, max(1, rows) / len(lows))
        return found

    def _axes_in(self, graph: Graph) -> Mapping[Variable, int]:
        if graph is not self._graph:  # what was seen of an earlier capture would keep its weights alive
            self._graph, self._axes = graph, self._choose(graph)
            self._seen.clear()
        return self._axes


def _leads_with_samples(values: Tensor, channel_axis: int, samples: int) -> bool:
    """Beyond doubt: a sequence that comes first may be as long as the batch is large."""
    sizes = values.movedim(channel_axis, -1).shape[:-1]
    return values.dim() > -channel_axis and sizes[0] == samples and samples not in sizes[1:]


def _summary(rows: Tensor) -> _Summary:
    if not len(rows):  # all padding, or an expert that no token chose
        return rows.new_zeros(4, rows.shape[1]), 0
    # A tall matrix reduces slowly unless its width suits the CPU's vectors, so slabs of it go first.
    slabs, some = rows.unflatten(0, (math.gcd(len(rows), _MOST_SLABS), -1)), rows[:: len(rows) // _MOST_ROWS | 1]
    return torch.stack([slabs.amin(0).amin(0), slabs.amax(0).amax(0), some.mean(0), some.square().mean(0)]), len(rows)
