"""Whether a runtime's outputs are as near the float model's as the simulation predicts."""

import math
from collections.abc import Sequence
from typing import Any

from fxq.execution.excerpts import excerpt
from fxq.execution.executor import Executor
from fxq.execution.feeds import Feed
from fxq.execution.figures import OutputError, output_errors, worst_of
from fxq.execution.meter import ErrorMeter, compared, counted_outputs, sqnr_between
from fxq.ir.graph import Graph
from fxq.onnx.divergence import after_choices

Results = Sequence[list[Any]]  # the outputs for each feed

# Rounding that falls the other way early in a deep network moves the SQNR of a few samples by less than this.
_LARGEST_GAP_DB, _LARGEST_GAP_FOR_A_FEED_DB = 3.0, 15.0
_CHANCE_DB = 10.0  # over the root of the number of values: how much further it moves that of a few values
# Quantized scores tie, so a runtime may choose other rows: up to one in ten, or twice as many as rounding changes.
_CHOSEN_DB, _GAP_FOR_CHOICES_DB = 20.0, 6.0


class Comparison:
    """Holds the outputs for some feeds, in float and as simulated."""

    def __init__(self, graph: Graph, feeds: Sequence[Feed]) -> None:
        self._graph, self.feeds = graph, feeds
        self.reference, self.simulated = (list(Executor(graph, quantized=acts).run(feeds)) for acts in (False, True))
        self.predicted = self.sqnr(self.reference, self.simulated)

    def sqnr(self, wanted: Results, actual: Results) -> float:
        meter = ErrorMeter()
        for *sides, feed in zip(wanted, actual, self.feeds, strict=True):
            meter.add(*(compared(self._graph, side, feed) for side in sides), weight=feed.weight)
        return meter.error().sqnr

    def errors(self, wanted: Results, actual: Results) -> list[OutputError]:
        sides = (zip(side, self.feeds, strict=True) for side in (wanted, actual))
        return output_errors(self._graph, *([excerpt(self._graph, *each) for each in side] for side in sides))

    def worst_feed(self, actual: Results) -> Feed:
        agreements = self._agreements(actual)
        return self.feeds[agreements.index(min(agreements))]

    def wrong_output(self, actual: Results, exact_db: float) -> str | None:
        """The worst, if they are further off than chance explains, and than the runtime's own `exact_db`."""
        graph, least = self._graph, min(self.predicted, exact_db)
        chosen = after_choices(graph)
        if any(variable in chosen for _, variable, _ in counted_outputs(graph, self.simulated[0])):
            least = min(least - _GAP_FOR_CHOICES_DB, _CHOSEN_DB)
        by_feed = zip(self._agreements(actual), self._agreements(self.reference), strict=True)
        is_off = any(found < min(predicted, least) - _LARGEST_GAP_FOR_A_FEED_DB for found, predicted in by_feed)
        if not is_off and self.sqnr(self.reference, actual) >= least - _LARGEST_GAP_DB - self._chance():
            return None
        errors = self.errors(self.simulated, actual)
        return worst_of([error for error in errors if error.name in graph.outputs] or errors).name

    def _agreements(self, other: Results) -> list[float]:
        return [sqnr_between(self._graph, *each) for each in zip(self.simulated, other, self.feeds, strict=True)]

    def _chance(self) -> float:
        tensors = (entry[2] for outputs in self.reference for entry in counted_outputs(self._graph, outputs))
        return _CHANCE_DB / math.sqrt(max(1, sum(tensor.numel() for tensor in tensors)))
