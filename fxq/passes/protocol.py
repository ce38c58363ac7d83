"""What a pass is, and how one is run."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

from fxq.execution.batches import Batch
from fxq.execution.executor import Executor, Observers
from fxq.ir.graph import Graph
from fxq.numerics.quantizers import DynamicQuantizer, StaticQuantizer


class Samples(list[Batch]):
    """Typical batches, which a pass works from. The functions in `fxq.stages` take them as they are."""

    def __init__(
        self, batches: Iterable[Batch], extremes: Iterable[Batch] = (), observers: Observers | None = None
    ) -> None:
        super().__init__(batches)
        self._extremes = list(extremes)  # for the passes that set ranges
        self._observers = observers or {}  # of the pass that this one shares its run with

    @property
    def _with_extremes(self) -> list[Batch]:
        return [*self, *self._extremes]


@dataclass(frozen=True)
class Progress:
    """What the passes so far, named in `kept`, have made of the `calibrated` graph."""

    calibrated: Graph
    graph: Graph
    sqnr: float
    kept: tuple[str, ...]

    @property
    def is_narrow(self) -> bool:
        return is_narrow(self.calibrated.modules())


class Pass(ABC):
    """One way to improve a calibrated graph. `quantize` keeps its result only if that lowers the error."""

    _samples: tuple[int, int] | None = (64, 128)  # how many an effort gives it, at 8 bits and below; None for all
    _changes_floats = False  # inside the graph, so that only the outputs can judge it
    _least_gain = 0.0  # the dB that it must win, if it has a price
    _credit = 0.0  # the dB that it may lose, if later passes win them back. With infinity, it is not measured alone
    _shares_run_with: "Pass | None" = None  # a later one, which observes this one's float run and so saves its own

    @property
    def name(self) -> str:
        """What the summary calls it. By default, its class's name."""
        return type(self).__name__

    def applies(self, progress: Progress) -> bool:
        """Whether an effort should try it. Those in `passes=` are always tried."""
        return True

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


def is_narrow(modules: Iterable[object]) -> bool:
    """Whether any is a quantizer of fewer than 8 bits."""
    return any(isinstance(module, StaticQuantizer | DynamicQuantizer) and module.format.bits < 8 for module in modules)
