"""Comparing what a runtime, or anything else that runs a model, computes with what it should."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from fxq.execution.batches import Batch
from fxq.execution.divergence import after_choices
from fxq.execution.excerpts import excerpt
from fxq.execution.executor import Executor
from fxq.execution.figures import OutputError, output_errors, worst_of
from fxq.execution.meter import ErrorMeter, comparable, compared, counted_outputs, decibels, sqnr_between
from fxq.execution.selections import matched
from fxq.ir.graph import Graph

Run = Callable[[Sequence[Tensor]], Sequence[Any]]  # from a graph's inputs to its outputs, both in order
Results = Sequence[Sequence[Any]]  # the outputs for each batch
View = Callable[[Sequence[Any]], Sequence[Any]]

# Rounding that falls the other way early in a deep network moves the SQNR of a few samples by less than this.
_LARGEST_GAP_DB, _LARGEST_GAP_FOR_A_BATCH_DB = 3.0, 15.0
_CHANCE_DB = 10.0  # over the root of the number of values: how much further it moves that of a few values
# It also spreads, until runtime and simulation agree little better than either does with float.
_SPREAD_DB = 6.0
_BFLOAT16_DB = 30.0  # what that type leaves of a deep network
# Quantized scores tie, so a runtime may choose other rows: up to one in ten, or twice as many as rounding changes.
_CHOSEN_DB, _GAP_FOR_CHOICES_DB = 20.0, 6.0


def compare(
    graph: Graph, run: Run, batches: Sequence[Batch], expected: Results | None = None, *, view: View = list
) -> "Comparison":
    """Call `run` on each batch, and set its outputs beside the `expected` ones, by default the simulation's.

    Args:
        view: picks the part of the graph's outputs that `run` gives.
    """
    expected = expected or list(map(view, Executor(graph, quantized=True).run(batches)))
    return Comparison(graph, batches, expected, [run(batch.inputs) for batch in batches], view)


class Comparison:
    """Figures are SQNRs in dB. In a verdict, `exact_db` is that beyond which the runtime's own arithmetic decides."""

    def __init__(self, graph: Graph, batches: Sequence[Batch], expected: Results, actual: Results, view: View) -> None:
        self.graph, self.batches, self.expected, self.actual, self._view = graph, batches, expected, actual, view

    def of(self, run: Run) -> "Comparison":
        """The same for another runtime."""
        other = copy.copy(self)
        other.actual = [run(batch.inputs) for batch in self.batches]
        return other

    @cached_property
    def in_float(self) -> Results:
        return list(map(self._view, Executor(self.graph).run(self.batches)))

    @property
    def agreement(self) -> float:
        """Of the actual outputs against the expected."""
        return self._sqnr(self.expected, self.actual)

    @property
    def sqnr(self) -> float:
        """Of the actual outputs against float."""
        return self._sqnr(self.in_float, self.actual)

    @cached_property
    def predicted(self) -> float:
        """Of the expected outputs against float."""
        return self._sqnr(self.in_float, self.expected)

    @property
    def errors(self) -> list[OutputError]:
        """Of each actual output against float."""
        return self._errors(self.in_float)

    @property
    def worst_batch(self) -> Batch:
        agreements = self._by_batch(self.actual)
        return self.batches[agreements.index(min(agreements))]

    @property
    def misshapen_outputs(self) -> list[str]:
        pairs = (zip(self.graph.outputs.items(), *sides, strict=True) for sides in zip(self.expected, self.actual))  # noqa: B905
        return [
            name
            for outputs in pairs
            for (name, variable), one, other in outputs
            if variable.is_tensor and None not in variable.shape and one.shape != other.shape
        ]

    def is_near(self, exact_db: float, margin_db: float | None = None) -> bool:
        """Whether every output, counted or not, is exact or, with a margin, about as near as float's is."""
        if self.misshapen_outputs:
            return False
        found = list(self._by_output(self.expected, self.actual))
        if (is_exact := min(found) >= exact_db) or margin_db is None:
            return is_exact
        predicted = self._by_output(self.in_float, self.expected)
        return all(db >= min(least - margin_db, exact_db) for db, least in zip(found, predicted, strict=True))

    def is_worse(self, exact_db: float) -> bool:
        """Whether the outputs are further from float than predicted, and than chance explains."""
        counted = (entry for outputs in self.expected for entry in counted_outputs(self.graph, outputs))
        chance = _CHANCE_DB / math.sqrt(max(1, sum(_independent_values(name, tensor) for name, _, tensor in counted)))
        return not self.sqnr >= min(self.predicted, exact_db) - _LARGEST_GAP_DB - chance

    def wrong_output(self, exact_db: float) -> str | None:
        """The verdict on many samples: the worst output, if all together are worse, or one batch is far worse."""
        least = self._allowing_for_ties(min(self.predicted, exact_db))
        by_batch = zip(self._by_batch(self.actual), self._by_batch(self.in_float), strict=True)
        is_off = any(found < min(predicted, least) - _LARGEST_GAP_FOR_A_BATCH_DB for found, predicted in by_batch)
        return self._worst_output() if is_off or self.is_worse(least) else None

    def differing_output(self, exact_db: float) -> str | None:
        """The verdict on a sample or two, whose distance from float is a matter of chance."""
        if self.agreement >= exact_db:
            return None
        nodes = (op for op in self.graph.operations.values() if op.quantizer and not op.inputs[0].is_constant)
        least = self.predicted - _SPREAD_DB if any(nodes) else max(self.predicted - _SPREAD_DB, _BFLOAT16_DB)
        return None if self.agreement >= self._allowing_for_ties(min(least, exact_db)) else self._worst_output()

    def _allowing_for_ties(self, least: float) -> float:
        counted = (variable for _, variable, _ in counted_outputs(self.graph, self.expected[0]))
        return least if after_choices(self.graph).isdisjoint(counted) else min(least - _GAP_FOR_CHOICES_DB, _CHOSEN_DB)

    def _worst_output(self) -> str:
        errors = self._errors(self.expected)
        return worst_of([error for error in errors if error.name in self.graph.outputs] or errors).name

    def _sqnr(self, wanted: Results, actual: Results) -> float:
        meter = ErrorMeter()
        for *sides, batch in zip(wanted, actual, self.batches, strict=True):
            meter.add(*(compared(self.graph, side, batch) for side in sides), weight=batch.weight)
        return meter.error().sqnr

    def _errors(self, wanted: Results) -> list[OutputError]:
        sides = (zip(side, self.batches, strict=True) for side in (wanted, self.actual))
        share = 1 / len(self.batches)
        return output_errors(self.graph, *([excerpt(self.graph, *each, share) for each in side] for side in sides))

    def _by_batch(self, other: Results) -> list[float]:
        return [sqnr_between(self.graph, *each) for each in zip(self.expected, other, self.batches, strict=True)]

    def _by_output(self, wanted: Results, actual: Results) -> Iterator[float]:
        """For each batch: a figure for each output, and one for the choice of rows."""
        for *sides, batch in zip(wanted, actual, self.batches, strict=True):
            outputs = (zip(self.graph.outputs.values(), side, strict=True) for side in sides)
            rows = matched(*([comparable(*pair, batch) for pair in side if pair[0].is_tensor] for side in outputs))
            for one, other in zip(rows.wanted, rows.actual, strict=True):
                (meter := ErrorMeter()).add([one], [other])
                yield meter.error().sqnr
            yield decibels((rows.lost / max(1, rows.rows)) ** 2)


def _independent_values(name: str, output: Tensor) -> int:
    """A token's logits count as one, since a single code that rounds the other way moves them all."""
    return math.prod(output.shape[:2]) if name == "logits" and output.dim() == 3 else output.numel()
