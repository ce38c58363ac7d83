"""Measuring quantized graphs against the float model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from fxq.execution.executor import Executor
from fxq.execution.feeds import Feed
from fxq.execution.figures import Excerpt, OutputError, excerpt, output_errors
from fxq.execution.meter import Error, ErrorMeter, compared, thinned
from fxq.ir.graph import Graph


@dataclass(frozen=True)
class Measurement:
    """Of one quantized graph.

    Attributes:
        sqnr: the plain one of the outputs. It is steady, and so the figure to choose between graphs by.
        score: that of the probe, or else the same again.
        errors: gives the figures for the user.
    """

    sqnr: float
    score: float
    errors: Callable[[], list[OutputError]]


class _Run(NamedTuple):
    outputs: list[Tensor]
    probed: list[Tensor]
    excerpt: Excerpt


class Reference:
    """Holds the float outputs for some feeds. `probe` names an operation whose output is measured too."""

    def __init__(self, graph: Graph, feeds: Sequence[Feed], probe: str | None = None) -> None:
        self._graph, self._feeds, self._probe = graph, feeds, probe
        self._wanted = list(self._runs(graph, quantized=False))

    def measure(self, graph: Graph) -> Measurement:
        outputs, probed, excerpts = ErrorMeter(), ErrorMeter(), []
        for wanted, actual in zip(self._wanted, self._runs(graph, quantized=True), strict=True):
            outputs.add(wanted.outputs, actual.outputs)
            excerpts.append(actual.excerpt)
            if self._probe:
                probed.add(wanted.probed, actual.probed)
        sqnr = outputs.error(of_all_ranks=True).sqnr
        score = probed.error(of_all_ranks=True).sqnr if self._probe else sqnr
        return Measurement(sqnr, score, lambda: output_errors(graph, [run.excerpt for run in self._wanted], excerpts))

    def error(self, outputs: Iterable[Sequence[Any]]) -> Error:
        """Of what some other run gave for each feed."""
        meter = ErrorMeter()
        for wanted, actual, feed in zip(self._wanted, outputs, self._feeds, strict=True):
            meter.add(wanted.outputs, compared(self._graph, actual, feed))
        return meter.error(of_all_ranks=True)

    def _runs(self, graph: Graph, *, quantized: bool) -> Iterator[_Run]:
        seen: list[Tensor] = []
        probed = [graph.operations[self._probe].output] if self._probe else []
        observers = dict.fromkeys(probed, lambda values, feed: seen.append(thinned(values, feed)))
        runs = Executor(graph, quantized=quantized).run(self._feeds, observers)
        for outputs, feed in zip(runs, self._feeds, strict=True):
            yield _Run(compared(graph, outputs, feed), seen[:], excerpt(graph, outputs, feed))
            seen.clear()
