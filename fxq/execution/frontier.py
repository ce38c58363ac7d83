"""Running a graph on many feeds a stretch at a time, so that a layer can change before the next one runs."""

import copy
from collections.abc import Iterator, Sequence, Set
from typing import Any

from torch import Tensor, nn

from fxq.execution.executor import Executor, Observers, Values, release_weights, together
from fxq.execution.feeds import Feed
from fxq.ir.graph import Graph
from fxq.ir.views import Operation, Variable


class Frontier:
    """Holds, for each feed, only those values that operations still to run will read.

    `observers` see each of their values once, on the way through the whole graph.
    """

    def __init__(
        self, graph: Graph, feeds: Sequence[Feed], *, quantized: bool = False, observers: Observers | None = None
    ) -> None:
        self.executor, self._observers, self._done = Executor(graph, quantized=quantized), observers or {}, 0
        self._places = {op: index for index, op in enumerate(self.executor.steps)}
        self.feeds = [feed.to(graph.device) for feed in feeds]
        self.values = [self.executor.start(feed, observers) for feed in self.feeds]

    def read(self, variable: Variable) -> list[tuple[Tensor, Feed]]:
        return [(values[variable], feed.at(variable)) for values, feed in zip(self.values, self.feeds, strict=True)]

    def run_until(self, op: Operation) -> None:
        self._run(self._places[op], {})

    def run_through(self, op: Operation, observers: Observers | None = None) -> None:
        """`observers` see what is computed on the way, and what is held already."""
        self._run(self._places[op] + 1, observers or {})

    def finish(self, observers: Observers | None = None) -> Iterator[list[Any]]:
        """The outputs for each feed in turn, which together may be too large to hold."""
        steps, every = self.executor.steps[self._done :], together(self._observers, observers or {})
        for feed in self.feeds:
            self.executor.show(values := self.values.pop(0), feed, observers or {})
            yield self.executor.finish(values, feed, steps, every)
        release_weights(steps)

    def refresh(self, site: Operation) -> None:
        """Take up a change to the quantizer of a weight that is already held."""
        rounded = site._operator(site.inputs[0].value)
        release_weights([site])
        for values in self.values:
            values[site.output] = rounded

    def fork(self, quantized: Set[nn.Module]) -> "Frontier":
        """Goes on from here by itself, with only these quantizers acting."""
        fork = copy.copy(self)
        fork.executor, fork.values = copy.copy(self.executor), [Values(values) for values in self.values]
        fork.executor.quantized = quantized
        return fork

    def _run(self, stop: int, observers: Observers) -> None:
        steps, every = self.executor.steps[self._done : stop], together(self._observers, observers)
        for values, feed in zip(self.values, self.feeds, strict=True):
            self.executor.show(values, feed, observers)
            self.executor.advance(values, feed, steps, every)
        self._done = max(self._done, stop)
        release_weights(steps)
