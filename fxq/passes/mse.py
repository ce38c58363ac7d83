"""Narrower ranges for activations: finer steps for most values, at the price of clipping a few."""

import torch

from fxq.calibration.calibrator import Calibrator, activation_quantizer_nodes, make_room_for_biases
from fxq.execution.executor import Observers
from fxq.ir.graph import Graph
from fxq.ir.layers import all_layers
from fxq.passes.protocol import Pass, Progress, Samples, is_narrow


class Mse(Pass):
    """Gives activations their MSE ranges. Weights keep their scales and codes.

    It observes once. That may be in an earlier pass's run, if no activation changes in between.
    """

    name = "mse"

    def __init__(self, *, also_if_balanced: bool = False) -> None:
        self._also_if_balanced = also_if_balanced
        self._calibrator: Calibrator | None = None

    def applies(self, progress: Progress) -> bool:
        """At 8 bits, a tensor whose channels are balanced has few outliers left that would be worth clipping."""
        return not _has_narrow_activations(progress) and (self._also_if_balanced or _rescaled_share(progress) < 0.5)

    def observers(self, graph: Graph) -> Observers:
        if self._calibrator or not activation_quantizer_nodes(graph):
            return {}
        self._calibrator = Calibrator(graph, "mse")
        return self._calibrator.observers

    def apply(self, graph: Graph, samples: Samples) -> bool:
        if self._calibrator is None:
            return False
        self._calibrator.move_to(graph)
        for batch in samples._extremes:
            self._calibrator.observe(batch)
        self._calibrator.set_activation_ranges()
        make_room_for_biases(all_layers(graph))
        return True


class NarrowMse(Mse):
    """For activations below 8 bits. It comes before the rounding of weights, whose error may hide its gain."""

    _credit = 1.5

    def applies(self, progress: Progress) -> bool:
        return _has_narrow_activations(progress)


def _has_narrow_activations(progress: Progress) -> bool:
    return is_narrow(node.quantizer for node in activation_quantizer_nodes(progress.calibrated))


def _rescaled_share(progress: Progress) -> float:
    """Of the activations' scales, those that passes have changed."""
    old, new = (
        {node.name: node._operator.scale for node in activation_quantizer_nodes(graph)}
        for graph in (progress.calibrated, progress.graph)
    )
    changed = [old[name] != new[name] for name in old if name in new]
    return float(torch.stack(changed).float().mean()) if changed else 1.0
