"""Narrower ranges for activations: finer steps for most values, at the price of clipping a few."""

from fxq.calibration.calibrator import Calibrator, activation_sites, make_room_for_biases
from fxq.execution.executor import Observers
from fxq.ir.graph import Graph
from fxq.ir.layers import all_layers
from fxq.passes.protocol import Pass, Samples


class ClipRanges(Pass):
    """Gives activations their MSE ranges. Weights keep their scales and codes.

    It observes once. That may be in an earlier pass's run, if no activation changes in between.
    """

    name = "MSE ranges"

    def __init__(self) -> None:
        self._calibrator: Calibrator | None = None

    def observers(self, graph: Graph) -> Observers:
        if self._calibrator or not activation_sites(graph):
            return {}
        self._calibrator = Calibrator(graph, "mse")
        return self._calibrator.observers

    def apply(self, graph: Graph, samples: Samples) -> bool:
        if self._calibrator is None:
            return False
        self._calibrator.move_to(graph)
        for feed in samples._extremes:
            self._calibrator.observe(feed)
        self._calibrator.set_activation_ranges()
        make_room_for_biases(all_layers(graph))
        return True
