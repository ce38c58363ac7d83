"""Cross-layer equalization (Nagel et al., "Data-Free Quantization", ICCV 2019), driven by activation ranges.

The layers that write a channel scale it to fill its quantizer's range, and the layers that read it scale it back, at
no cost when run.
"""

from fxq.calibration.calibrator import activation_quantizer_nodes, free_quantizer_nodes, make_room_for_biases
from fxq.calibration.discarded import coverable_range, useful_range
from fxq.execution.gains import noise_gains
from fxq.ir.graph import Graph
from fxq.ir.layers import all_layers
from fxq.ir.views import Operation, Variable
from fxq.passes.balancing import Balancing
from fxq.passes.channels import Channels, is_uniform
from fxq.passes.equalization_groups import Gate, Group, closed_groups, gates_of
from fxq.passes.equalization_solver import solve
from fxq.passes.protocol import Samples
from fxq.passes.transforms import ChannelTransform, apply_transform, must_fold


class Equalization(Balancing):
    """Chooses the divisors and the ranges together. If it `clips`, a range may leave out peaks that were seen."""

    name = "equalization"

    def __init__(self, *, clips: bool = True) -> None:
        super().__init__()
        self._clips = clips

    def axes(self, graph: Graph) -> dict[Variable, int]:
        return {node.output: axis for node, axis in _quantizer_nodes(_usable_groups(graph), gates_of(graph)).items()}

    def balance(self, graph: Graph, profiles: dict[Variable, Channels], samples: Samples) -> bool:
        if not (groups := _usable_groups(graph)):
            return False
        nodes = _quantizer_nodes(groups, gates := gates_of(graph))
        for node in nodes:
            profiles[node.output] = profiles[node.output].above(useful_range(node.output)[0])
        divisors, ranges = solve(groups, gates, profiles, noise_gains(graph, samples, nodes))
        writers = [*(layer.op for group in groups for layer in group.writers), *(gate.factor for gate in gates)]
        for group in groups:
            # No bound of a ReLU6 comes to lie below the old one, so the quantizer still absorbs it.
            for clamp in (op for op in group.producers() if op.type == "clamp" and op["max"] is not None):
                divisors[clamp.output] = divisors[clamp.output].view(-1, *[1] * (-1 - group.axes[clamp.output]))
                writers.append(clamp)
            divisors |= {norm.output: 1 / divisors[source] for norm, source in group.norms.items()}
            writers += group.norms
        readers = [layer for group in groups for layer in group.readers]
        apply_transform(ChannelTransform(writers, readers, list(nodes), divisors=divisors), profiles)
        for node, (low, high) in ranges.items():
            if not self._clips:
                low = low.minimum((seen := profiles[node.output]).lows.amin())
                high = high.maximum(seen.highs.amax().clamp(max=coverable_range(node)[1]))
            node._operator.set_range(low, high)
        make_room_for_biases(all_layers(graph))
        return True


def _quantizer_nodes(groups: list[Group], gates: list[Gate]) -> dict[Operation, int]:
    """Each with its channel axis."""
    inside = {node: group.axes[node.output] for group in groups for node in group.nodes()}
    return inside | {gate.node: 1 - len(gate.result.shape) for gate in gates if gate.node and groups}


def _usable_groups(graph: Graph) -> list[Group]:
    free = {node.output for node in free_quantizer_nodes(graph) if is_uniform(node)}
    bound = {node.output for node in activation_quantizer_nodes(graph)} - free
    if must_fold(graph):  # a ReLU6 would need a bound for each channel
        bound |= {op.output for op in graph.operations.values() if op.type == "clamp"}
    return [group for group in closed_groups(graph) if bound.isdisjoint(group.axes) and not free.isdisjoint(group.axes)]
