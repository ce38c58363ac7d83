"""What fresh data will do to ranges.

No calibration sample is clipped by a range that it has set itself, but one fresh sample in so many will be. In a small
tensor, that can be most of the error. An exponential tail, fitted to the largest values, tells how much it is.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import NormalDist

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq._support.distributed import concatenated, reduced
from fxq.calibration.calibrator import activation_sites, free_sites, make_room_for_biases
from fxq.calibration.discarded import coverable_range
from fxq.calibration.reservoir import Sample
from fxq.execution.executor import Executor
from fxq.execution.feeds import Feed, samples_in
from fxq.execution.figures import OutputError
from fxq.execution.reference import Reference
from fxq.execution.sample import example_samples, leading
from fxq.ir.graph import Graph
from fxq.ir.layers import all_layers, layer_of
from fxq.ir.views import Operation, passes_scale
from fxq.numerics.formats import fit_grid
from fxq.targets.work import size

_FEWEST_FITTED, _MOST_FITTED_SHARE = 16, 1 / 32  # values of a tail
_MOST_SEEN = 1 << 20  # values of a tensor in all the data; among more, a record's share of the error is too small
_MOST_RUN, _FEWEST_SAMPLES = 1 << 22, 8  # values of all tensors, unless so few samples have more
_NOTABLE = 0.2  # of the noise of rounding
_HEADROOM = 2 ** torch.linspace(0, 2, 25)
_BOUNDED = ("clamp", "hardsigmoid", "sigmoid", "softmax", "tanh")


@dataclass(frozen=True)
class _Tail:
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


class Tails:
    """Of the small quantized tensors of a graph. They hold for any graph whose float values are the same."""

    def __init__(self, graph: Graph, sample: Sample) -> None:
        sizes = {site: size(site.output) / example_samples(graph) for site in activation_sites(graph)}
        affordable = max(_FEWEST_SAMPLES, int(_MOST_RUN / max(1, sum(sizes.values()))))
        feeds = [*leading(sample.typical, affordable), *sample.extremes]
        run, seen = reduced(torch.tensor([sum(map(samples_in, feeds)), sample.size])).tolist()
        small = (site for site, values in sizes.items() if 0 < values * seen < _MOST_SEEN and _may_clip(site))
        lengths, largest = {site: _tail_length(site, sizes[site] * run) for site in small}, defaultdict(list)

        def observe(site: Operation, values: Tensor, feed: Feed) -> None:
            rows = feed.by_sample(feed.without_padding(values)).unsqueeze(-1).flatten(1)
            # Zeros make all rows as long, and belong to no tail.
            sides = F.pad(torch.stack([-rows, rows], 1), (0, max(0, lengths[site] - rows.shape[1])))
            largest[site].append(sides.topk(lengths[site]).values.cpu())

        if lengths:
            Executor(graph).observe(feeds, {site.output: functools.partial(observe, site) for site in lengths})
        self._by_tensor = {}
        for site in lengths:
            below, above = concatenated(torch.cat(largest[site])).unbind(1)
            counts, (floor, ceiling) = (sizes[site] * run, sizes[site] * seen), coverable_range(site)
            self._by_tensor[site.inputs[0].name] = _tail(below, -floor, *counts), _tail(above, ceiling, *counts)

    def make_headroom(self, graph: Graph) -> bool:
        """Widen each range as far as the clipping that it spares is worth the coarser steps; False if none is."""
        is_changed = False
        for site, below, above in self._at(free_sites(graph)):
            ends, bounds = _ends(site)[:, None], torch.tensor(coverable_range(site)).abs()[:, None]
            lows, highs = torch.meshgrid(*(ends * _HEADROOM).minimum(bounds).maximum(ends), indexing="ij")
            steps, _ = fit_grid(site._operator.format, -lows, highs)
            if best := int((steps.square() / 12 + below.noise(lows) + above.noise(highs)).argmin()):
                site._operator.set_range(*torch.stack([-lows, highs]).flatten(1)[:, best].to(graph.device))
                is_changed = True
        if is_changed:
            make_room_for_biases(all_layers(graph))
        return is_changed

    def clipped(self, graph: Graph) -> list[tuple[Operation, _Tail, _Tail]]:
        """The quantizers at which clipping will count beside rounding."""
        return [
            (site, below, above)
            for site, below, above in self._at(activation_sites(graph))
            for low, high in [_ends(site)]
            if below.noise(low) + above.noise(high) > _NOTABLE * float(site._operator.scale) ** 2 / 12
        ]

    def errors(self, graph: Graph, reference: Reference) -> list[OutputError]:
        """The figures on fresh data: each tail shrinks by as much as clipping will cost it."""

        def shrunk(site: Operation, below: _Tail, above: _Tail, values: Tensor) -> Tensor:
            result = site._operator(values)
            for sign, tail, end in zip((-1, 1), (below, above), _ends(site), strict=True):
                result = result - sign * float(tail.lost(end).sqrt()) * (sign * result - tail.start).relu()
            return result

        stand_ins = {entry[0]: functools.partial(shrunk, *entry) for entry in self.clipped(graph)}
        return reference.errors(Executor(graph, quantized=True, stand_ins=stand_ins).run(reference.feeds))

    def _at(self, sites: Iterable[Operation]) -> list[tuple[Operation, _Tail, _Tail]]:
        return [(site, *tails) for site in sites if (tails := self._by_tensor.get(site.inputs[0].name))]


def _may_clip(site: Operation) -> bool:
    source, quantizer = site.inputs[0].producer, site._operator
    while source and passes_scale(source):
        source = source.inputs[0].producer
    is_bounded = source is not None and (source.type in _BOUNDED or source.quantizer is not None)
    return not (is_bounded or quantizer.fixed or quantizer.format.exponent_bits)


def _tail_length(site: Operation, count: float) -> int:
    """Balancing lines up the records of all channels, so a tail must reach below those."""
    layers = filter(None, map(layer_of, (*site.children, site.inputs[0].producer)))
    channels = site.output.shape[next((layer.channel_axis for layer in layers), -1)] if site.output.shape else 1
    return max(_FEWEST_FITTED, min(2 * (channels or 1), int(_MOST_FITTED_SHARE * count)))


def _tail(largest: Tensor, bound: float, run: float, seen: float) -> _Tail:
    """From each sample's `largest` among `run` values, which hold the record of all `seen`.

    Channels at different levels make all values look like a long tail, and one loud sample makes the samples' peaks
    look like one. A true one shows in both.
    """
    length = largest.shape[1]
    of_values = _fitted(largest, length, bound, run, seen)
    of_peaks = _fitted(largest[:, :1], min(length, len(largest) // 2 + 1), bound, run, seen)
    return min(of_values, of_peaks, key=lambda tail: tail.spread if tail.share else 0)


def _fitted(largest: Tensor, length: int, bound: float, run: float, seen: float) -> _Tail:
    """Values beyond `bound` make no difference."""
    tail = largest.flatten().topk(length).values
    record, start = float(tail[0]), float(tail[-1])
    if 4 * length > run or not 0 < start < record < bound:
        return _Tail()
    # A tail that reaches further than a normal one, such as a log-normal one, also spreads more the further out it is.
    # One loud sample is no sign of that: its own values thin out as normal ones do.
    normal_reach = NormalDist().inv_cdf(1 / 2 / seen) / NormalDist().inv_cdf(length / run)
    of_one_sample = (int((largest >= start).sum(1).amax()) - 1) / length
    growth = max(1, record / start / normal_reach) ** (1 - of_one_sample) * (start / record) ** of_one_sample
    return _Tail(start, (float(tail[:-1].mean()) - start) * growth, length / seen, record)


def _ends(site: Operation) -> Tensor:
    """How far a quantizer reaches below zero, and above."""
    quantizer = site._operator
    codes = torch.tensor([quantizer.format.lowest, quantizer.format.highest])
    return ((codes - quantizer.zero_point.cpu()) * quantizer.scale.cpu()).abs()
