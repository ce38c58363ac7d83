"""Measuring quantized graphs against the float model."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fxq.execution.batches import Batch
from fxq.execution.excerpts import Excerpt, excerpt
from fxq.execution.executor import Executor
from fxq.execution.figures import OutputError, output_errors
from fxq.execution.meter import Error, ErrorMeter, compared, thinned
from fxq.ir.graph import Graph

_SAME_DB = 80.0


class Measurement(NamedTuple):
    """Of one quantized graph.

    Attributes:
        sqnr: the plain one of the outputs. It is steady, and so the figure to choose between graphs by. Each sample
            counts alike, whatever its weight, so that no graph wins by giving up a rare one.
        errors: the figures for the user.
        features: some of the probe's output, for each batch.
    """

    sqnr: float
    errors: list[OutputError]
    features: list[Tensor]


class _Run(NamedTuple):
    outputs: list[Tensor]
    probed: list[Tensor]
    excerpt: Excerpt


class Reference:
    """Holds the float outputs for some batches. `probe` names an operation whose output is measured too."""

    def __init__(self, graph: Graph, batches: Sequence[Batch], probe: str | None = None) -> None:
        self._graph, self.batches, self._probe = graph, batches, probe
        self._wanted = list(self._runs(graph, batches, quantized=False))

    def measure(self, graph: Graph) -> Measurement:
        meter, features, excerpts = ErrorMeter(), list[Tensor](), []
        for wanted, actual in zip(self._wanted, self._runs(graph, self.batches, quantized=True), strict=True):
            meter.add(wanted.outputs, actual.outputs)
            excerpts.append(actual.excerpt)
            features += actual.probed
        return Measurement(meter.error(of_all_ranks=True).sqnr, self._errors(excerpts), features)

    def sqnr_of_features(self, features: Sequence[Tensor]) -> float:
        meter = ErrorMeter()
        for wanted, actual in zip(self._wanted, features, strict=True):
            meter.add(wanted.probed, [actual])
        return meter.error(of_all_ranks=True).sqnr

    def has_features_of(self, graph: Graph) -> bool:
        """Whether the probe's float output is the same there, as the first batch shows."""
        meter = ErrorMeter()
        for wanted, actual in zip(self._wanted[:1], self._runs(graph, self.batches[:1], quantized=False), strict=True):
            meter.add(wanted.probed, actual.probed)
        return meter.error(of_all_ranks=True).sqnr > _SAME_DB

    def errors(self, outputs: Iterable[Sequence[Any]]) -> list[OutputError]:
        """The figures of what some other run gave for each batch."""
        return self._errors(list(map(self._excerpt, outputs, self.batches)))

    def error(self, outputs: Iterable[Sequence[Any]]) -> Error:
        """Of what some other run gave for each batch. Where there are several figures, its SQNR is the lowest."""
        meter, excerpts = ErrorMeter(), []
        for wanted, actual, batch in zip(self._wanted, outputs, self.batches, strict=True):
            meter.add(wanted.outputs, compared(self._graph, actual, batch), weight=batch.weight)
            excerpts += [self._excerpt(actual, batch)] if self._has_several_figures else []
        error = meter.error(of_all_ranks=True)
        return dataclasses.replace(error, sqnr=min(e.sqnr for e in self._errors(excerpts))) if excerpts else error

    @functools.cached_property
    def _has_several_figures(self) -> bool:
        return len(self._errors([run.excerpt for run in self._wanted])) > 1

    def _errors(self, excerpts: Sequence[Excerpt]) -> list[OutputError]:
        return output_errors(self._graph, [run.excerpt for run in self._wanted], excerpts)

    def _excerpt(self, outputs: Sequence[Any], batch: Batch, graph: Graph | None = None) -> Excerpt:
        return excerpt(graph or self._graph, outputs, batch, 1 / len(self.batches))

    def _runs(self, graph: Graph, batches: Sequence[Batch], *, quantized: bool) -> Iterator[_Run]:
        seen: list[Tensor] = []
        probed = [op.output for op in graph.operations.values() if op.name == self._probe]
        observers = dict.fromkeys(probed, lambda values, batch: seen.append(thinned(values, batch).float()))

        def kept(outputs: Sequence[Any], batch: Batch) -> _Run:
            features = [seen.pop(0) for _ in probed]
            return _Run(compared(graph, outputs, batch), features, self._excerpt(outputs, batch, graph))

        return map(kept, Executor(graph, quantized=quantized).run(batches, observers), batches)
