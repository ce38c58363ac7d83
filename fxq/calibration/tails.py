"""What fresh data will do to ranges.

No calibration sample is clipped by a range that it has set itself, but one fresh sample in so many will be. In a small
tensor, that can be most of the error. An exponential tail, fitted to the largest values, tells how much it is.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fxq._support.distributed import concatenated, reduced
from fxq.calibration.calibrator import activation_sites, free_sites, make_room_for_biases
from fxq.calibration.discarded import coverable_range
from fxq.calibration.reservoir import Sample
from fxq.execution.executor import Executor
from fxq.execution.feeds import Feed
from fxq.execution.figures import OutputError
from fxq.execution.reference import Reference
from fxq.execution.sample import example_samples, leading
from fxq.ir.graph import Graph
from fxq.ir.layers import all_layers
from fxq.ir.views import Operation, passes_scale
from fxq.numerics.formats import fit_grid
from fxq.targets.work import size

_FITTED = 16  # values of a tail
_MOST_SEEN = 1 << 20  # values of a tensor in all the data; among more, a record's share of the error is too small
_MOST_RUN, _FEWEST_SAMPLES = 1 << 22, 8  # values of all tensors, unless so few samples have more
_LIGHT = 1.5  # the record over the start of the tail, as for a normal distribution
_HEADROOM = 2 ** torch.linspace(0, 2, 25)
_BOUNDED = ("clamp", "hardsigmoid", "sigmoid", "softmax", "tanh")


@dataclass(frozen=True)
class _Tail:
    """One side of a tensor, in distances from zero. Beyond `start`, there are `share` of its values."""

    start: float = 0.0
    spread: float = 1.0
    share: float = 0.0
    record: float = 0.0

    def clipped(self, ends: Tensor) -> Tensor:
        """The share of its power about `start` that is lost at `ends`, apart from what the data has shown."""
        return ((self.start - ends.clamp(min=self.record)) / self.spread).exp() * bool(self.share)

    def noise(self, ends: Tensor) -> Tensor:
        """The mean squared error that this adds to the whole tensor."""
        return 2 * self.spread**2 * self.share * self.clipped(ends)


class Tails:
    """Of the small quantized tensors of a graph. They hold for any graph whose float values are the same."""

    def __init__(self, graph: Graph, sample: Sample) -> None:
        samples = int(reduced(torch.tensor(sample.size)))
        sizes = {site: size(site.output) / example_samples(graph) for site in activation_sites(graph)}
        small = [site for site, values in sizes.items() if 0 < values * samples < _MOST_SEEN and _may_clip(site)]
        largest = defaultdict(list)

        def observe(site: Operation, values: Tensor, feed: Feed) -> None:
            flat = feed.without_padding(values).flatten()
            largest[site].append(_largest(torch.stack([-flat, flat], 1)))

        if small:
            feeds = leading(sample.typical, max(_FEWEST_SAMPLES, int(_MOST_RUN / sum(sizes.values()))))
            observers = {site.output: functools.partial(observe, site) for site in small}
            Executor(graph).observe([*feeds, *sample.extremes], observers)
        self._by_tensor = {}
        for site in small:
            (below, above), count = _largest(concatenated(torch.cat(largest[site]))).T.tolist(), sizes[site] * samples
            floor, ceiling = coverable_range(site)
            self._by_tensor[site.inputs[0].name] = _fitted(below, -floor, count), _fitted(above, ceiling, count)

    def __bool__(self) -> bool:
        return bool(self._by_tensor)

    def make_headroom(self, graph: Graph) -> None:
        """Widen each range as far as the clipping that it spares is worth the coarser steps."""
        for site, below, above in self._at(free_sites(graph)):
            ends, bounds = _ends(site)[:, None], torch.tensor(coverable_range(site)).abs()[:, None]
            lows, highs = torch.meshgrid(*(ends * _HEADROOM).minimum(bounds).maximum(ends), indexing="ij")
            steps, _ = fit_grid(site._operator.format, -lows, highs)
            if best := int((steps.square() / 12 + below.noise(lows) + above.noise(highs)).argmin()):
                site._operator.set_range(*torch.stack([-lows, highs]).flatten(1)[:, best].to(graph.device))
        make_room_for_biases(all_layers(graph))

    def errors(self, graph: Graph, reference: Reference) -> list[OutputError]:
        """The figures on fresh data: each tail shrinks by as much as clipping will cost it."""

        def shrunk(site: Operation, below: _Tail, above: _Tail, values: Tensor) -> Tensor:
            result = site._operator(values)
            for sign, tail, end in zip((-1, 1), (below, above), _ends(site), strict=True):
                result = result - sign * float(tail.clipped(end).sqrt()) * (sign * result - tail.start).relu()
            return result

        stand_ins = {entry[0]: functools.partial(shrunk, *entry) for entry in self._at(activation_sites(graph))}
        return reference.errors(Executor(graph, quantized=True, stand_ins=stand_ins).run(reference.feeds))

    def _at(self, sites: Iterable[Operation]) -> list[tuple[Operation, _Tail, _Tail]]:
        return [(site, *tails) for site in sites if (tails := self._by_tensor.get(site.inputs[0].name))]


def _may_clip(site: Operation) -> bool:
    source, quantizer = site.inputs[0].producer, site._operator
    while source and passes_scale(source):
        source = source.inputs[0].producer
    is_bounded = source is not None and (source.type in _BOUNDED or source.quantizer is not None)
    return not (is_bounded or quantizer.fixed or quantizer.format.exponent_bits)


def _largest(sides: Tensor) -> Tensor:
    return sides.topk(min(_FITTED + 1, len(sides)), dim=0).values


def _fitted(largest: list[float], bound: float, count: float) -> _Tail:
    """From the `largest` of `count` values. Beyond `bound`, values make no difference."""
    if len(largest) <= _FITTED or not 0 < (start := largest[-1]) < (record := largest[0]) < bound:
        return _Tail()
    spread = sum(largest[:-1]) / _FITTED - start
    # A heavy tail, such as a log-normal one, spreads more the further out it is.
    return _Tail(start, spread * max(1, record / start / _LIGHT), _FITTED / count, record)


def _ends(site: Operation) -> Tensor:
    """How far a quantizer reaches below zero, and above."""
    quantizer = site._operator
    codes = torch.tensor([quantizer.format.lowest, quantizer.format.highest])
    return ((codes - quantizer.zero_point.cpu()) * quantizer.scale.cpu()).abs()
