"""Running a graph on many batches a stretch at a time, so that a layer can change before the next one runs."""

import copy
from collections.abc import Iterator, Sequence, Set
from typing import Any

from torch import Tensor, nn

from fxq.execution.batches import Batch
from fxq.execution.executor import Executor, Observers, Values, together
from fxq.ir.graph import Graph
from fxq.ir.views import Operation, Variable


class Frontier:
    """Holds, for each batch, only those values that operations still to run will read.

    `observers` see each of their values once, on the way through the whole graph.
    """

    def __init__(
        self, graph: Graph, batches: Sequence[Batch], *, quantized: bool = False, observers: Observers | None = None
    ) -> None:
        self.executor, self._observers, self._done = Executor(graph, quantized=quantized), observers or {}, 0
        self._places = {op: index for index, op in enumerate(self.executor.steps)}
        self.batches = [batch.to(graph.device) for batch in batches]
        self.values = [self.executor.start(batch, observers) for batch in self.batches]

    def read(self, variable: Variable) -> list[tuple[Tensor, Batch]]:
        return [(values[variable], batch.at(variable)) for values, batch in zip(self.values, self.batches, strict=True)]

    def run_until(self, op: Operation, observers: Observers | None = None) -> None:
        """`observers` see what is computed on the way, and what is held already."""
        self._run(self._places[op], observers or {})

    def run_through(self, op: Operation) -> None:
        self._run(self._places[op] + 1, {})

    def finish(self) -> Iterator[list[Any]]:
        """The outputs for each batch in turn."""
        runs = zip(self.values, self.batches, strict=True)
        return self.executor.finish_all(runs, self.executor.steps[self._done :], self._observers)

    def refresh(self, node: Operation) -> None:
        """Take up a change to the quantizer of a weight that is already held."""
        rounded = node._operator(node.inputs[0].value)
        node._operator.release()
        for values in self.values:
            values[node.output] = rounded

    def fork(self, quantized: Set[nn.Module]) -> "Frontier":
        """Goes on from here by itself, with only these quantizers acting."""
        fork = copy.copy(self)
        fork.executor, fork.values = copy.copy(self.executor), [Values(values) for values in self.values]
        fork.executor.quantized = quantized
        return fork

    def _run(self, stop: int, observers: Observers) -> None:
        runs = list(zip(self.values, self.batches, strict=True))
        for values, batch in runs:
            self.executor.show(values, batch, observers)
        self.executor.advance_all(runs, self.executor.steps[self._done : stop], together(self._observers, observers))
        self._done = max(self._done, stop)
