"""What fresh data will do to ranges.

No calibration sample is clipped by a range that it has set itself, but one fresh sample in so many will be. In a small
tensor, that can be most of the error. An exponential tail, fitted to the largest values, tells how much it is.
"""

import functools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from fxq._support.distributed import reduced
from fxq.calibration.calibrator import activation_quantizer_nodes, free_quantizer_nodes, make_room_for_biases
from fxq.calibration.discarded import coverable_range
from fxq.calibration.reservoir import Sample
from fxq.calibration.tail_fit import Tail, TailFit
from fxq.execution.batches import samples_in
from fxq.execution.executor import Executor
from fxq.execution.figures import OutputError
from fxq.execution.reference import Reference
from fxq.execution.sample import joined, leading
from fxq.ir.graph import Graph
from fxq.ir.layers import all_layers, layer_of
from fxq.ir.views import Operation, passes_scale
from fxq.numerics.formats import scale_and_zero_point
from fxq.planning.work import example_samples, size

_MOST_SEEN = 1 << 20  # values of a tensor in all the data; among more, a record's share of the error is too small
_MOST_RUN, _FEWEST_SAMPLES = 1 << 22, 8  # values of all tensors, unless so few samples have more
_NOTABLE = 0.2  # of the noise of rounding
# What headroom may cost. Few of the samples that judge lie in a tail, so they show its price better than its gain.
_PREMIUM_DB = 1.5
_HEADROOM = 2 ** torch.linspace(0, 2, 25)
_BOUNDED = ("clamp", "hardsigmoid", "sigmoid", "softmax", "tanh")


class Tails:
    """Of the small quantized tensors of a graph. They hold for any graph whose float values are the same."""

    def __init__(self, graph: Graph, sample: Sample) -> None:
        sizes = {node: size(node.output) / example_samples(graph) for node in activation_quantizer_nodes(graph)}
        affordable = max(_FEWEST_SAMPLES, int(_MOST_RUN / max(1, sum(sizes.values()))))
        batches = [*leading(sample.typical, affordable), *sample.extremes]
        run, seen = reduced(torch.tensor([sum(map(samples_in, batches)), sample.size])).tolist()
        small = (node for node, values in sizes.items() if 1 < values * seen < _MOST_SEEN and _may_clip(node))
        fits = {node: _fit(node, sizes[node] * run, sizes[node] * seen) for node in small}
        if fits:
            Executor(graph).observe(joined(graph, batches), {node.output: fit for node, fit in fits.items()})
        self._by_tensor = {node.inputs[0].name: fit.tails(*coverable_range(node)) for node, fit in fits.items()}

    def settle(
        self, graph: Graph, reference: Reference, measured: list[OutputError] | None = None, *, headroom: bool
    ) -> list[OutputError]:
        """The figures on fresh data. `measured` are those on the sample, if they are known.

        With `headroom`, ranges are widened first, unless that clearly lowers the figures.
        """

        @functools.cache
        def present() -> list[OutputError]:
            return measured if measured and not self.clipped(graph) else self.errors(graph, reference)

        if not (headroom and (ranges := dict(self._wider_ranges(graph)))):
            return present()
        wider = graph._fork()
        for name, ends in ranges.items():
            wider.operations[name]._operator.set_range(*ends.to(graph.device))
        make_room_for_biases(all_layers(wider))
        widened = self.errors(wider, reference)
        # Fresh data only lowers the measured figures, so beating those spares a run.
        if (measured and _is_nearly_as_good(widened, measured)) or _is_nearly_as_good(widened, present()):
            graph._become(wider)
            return widened
        return present()

    def clipped(self, graph: Graph) -> list[tuple[Operation, Tail, Tail]]:
        """The quantizers at which clipping will count beside rounding."""
        return [
            (node, below, above)
            for node, below, above in self._at(activation_quantizer_nodes(graph))
            for low, high in [_ends(node)]
            if below.noise(low) + above.noise(high) > _NOTABLE * float(node._operator.scale) ** 2 / 12
        ]

    def errors(self, graph: Graph, reference: Reference) -> list[OutputError]:
        """The figures on fresh data: each tail shrinks by as much as clipping will cost it."""

        def shrunk(node: Operation, below: Tail, above: Tail, values: Tensor) -> Tensor:
            result = node._operator(values)
            for sign, tail, end in zip((-1, 1), (below, above), _ends(node), strict=True):
                result = result - sign * float(tail.lost(end).sqrt()) * (sign * result - tail.start).relu()
            return result

        stand_ins = {entry[0]: functools.partial(shrunk, *entry) for entry in self.clipped(graph)}
        return reference.errors(Executor(graph, quantized=True, stand_ins=stand_ins).run(reference.batches))

    def _wider_ranges(self, graph: Graph) -> Iterator[tuple[str, Tensor]]:
        """By the quantizer's name, where the clipping that they spare its tensor is worth the coarser steps."""
        for node, below, above in self._at(free_quantizer_nodes(graph)):
            ends, bounds = _ends(node)[:, None], torch.tensor(coverable_range(node)).abs()[:, None]
            lows, highs = torch.meshgrid(*(ends * _HEADROOM).minimum(bounds).maximum(ends), indexing="ij")
            steps, _ = scale_and_zero_point(node._operator.format, -lows, highs)
            if best := int((steps.square() / 12 + below.noise(lows) + above.noise(highs)).argmin()):
                yield node.name, torch.stack([-lows, highs]).flatten(1)[:, best]

    def _at(self, nodes: Iterable[Operation]) -> list[tuple[Operation, Tail, Tail]]:
        return [(node, *tails) for node in nodes if (tails := self._by_tensor.get(node.inputs[0].name))]


def _is_nearly_as_good(errors: list[OutputError], others: list[OutputError]) -> bool:
    return min(error.worst_db for error in errors) > min(error.worst_db for error in others) - _PREMIUM_DB


def _may_clip(node: Operation) -> bool:
    source, quantizer = node.inputs[0].producer, node._operator
    while source and passes_scale(source):
        source = source.inputs[0].producer
    is_bounded = source is not None and (source.type in _BOUNDED or source.quantizer is not None)
    return bool(node.output.shape) and quantizer.format.element.is_uniform and not (is_bounded or quantizer.fixed)


def _fit(node: Operation, run: float, seen: float) -> TailFit:
    layers = filter(None, map(layer_of, (*node.children, node.inputs[0].producer)))
    axis = next((layer.channel_axis for layer in layers), -1)
    return TailFit(node.output.shape[axis] or 1, axis, run, seen)


def _ends(node: Operation) -> Tensor:
    """How far a quantizer reaches below zero, and above."""
    quantizer = node._operator
    codes = torch.tensor([quantizer.format.lowest, quantizer.format.highest])
    return ((codes - quantizer.zero_point.cpu()) * quantizer.scale.cpu()).abs()
