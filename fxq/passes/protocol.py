"""What a pass is, and how one is run."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from fxq.execution.executor import Executor, Observers
from fxq.execution.feeds import Feed
from fxq.ir.graph import Graph


class Samples(list[Feed]):
    """Typical batches, which a pass works from. The functions in `fxq.stages` take them as they are."""

    def __init__(self, feeds: Iterable[Feed], later: Observers | None = None, extremes: Iterable[Feed] = ()) -> None:
        super().__init__(feeds)
        self._later = later or {}  # a later pass's observers, for this one's run of the float model
        self._extremes = list(extremes)  # for the passes that set ranges

    @property
    def _with_extremes(self) -> list[Feed]:
        return [*self, *self._extremes]


class Pass(ABC):
    """One way to improve a calibrated graph. `quantize` keeps its result only if that lowers the error."""

    @property
    def name(self) -> str:
        """What the summary calls it. By default, its class's name."""
        return type(self).__name__

    def observers(self, graph: Graph) -> Observers:
        """Say what to measure before `apply`.

        Returns:
            For some variables, a function that is called as `observer(values, batch)` with their float values for each
            batch. `batch.rows(values, axis)` gives a row of channels for each position that is not padding.
        """
        return {}

    @abstractmethod
    def apply(self, graph: Graph, samples: Samples) -> bool | None:
        """Change `graph` in place, and leave what it computes in float as it is.

        Returns:
            False if nothing changed, which spares a measurement.
        """

    def _calibration_observers(self, graph: Graph) -> Observers:
        """The first pass may measure while the graph is calibrated, which saves a run."""
        return {}


def run_pass(work: Pass, graph: Graph, samples: Samples) -> bool:
    """Returns whether anything changed."""
    graph._adopt(graph.plan)
    if observers := work.observers(graph):
        Executor(graph).observe(samples, observers)
    return work.apply(graph, samples) is not False
