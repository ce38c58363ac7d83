"""Raising some layers of a refined graph to more bits, or to float."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from torch import nn

from fxq.calibration.calibrator import make_room_for_biases, recalibrate
from fxq.execution.feeds import Feed
from fxq.ir.graph import Graph
from fxq.ir.layers import all_layers
from fxq.ir.views import Operation
from fxq.numerics.quantizers import ActivationQuantizer, BiasQuantizer, GridQuantizer, WeightQuantizer
from fxq.planning.costs import cost_in_float
from fxq.planning.insertion import without_quantizers
from fxq.planning.overrides import Overrides, resolve_overrides
from fxq.planning.ownership import Move, input_sites, quantized_layers
from fxq.planning.planner import Planner
from fxq.planning.schemes import Scheme

Raised = Mapping[str, Scheme | None]  # by the name of the operation; None stands for float


class Raiser:
    """`held` are the operations that the user, or an earlier decision, has settled."""

    def __init__(self, graph: Graph, planner: Planner, overrides: Overrides | None, feeds: Sequence[Feed]) -> None:
        self._graph, self._planner, self._feeds = graph, planner, feeds
        self.in_float = without_quantizers(graph)
        overridden = resolve_overrides(self.in_float, overrides, planner.backend)
        self.in_float._notes = list(graph._notes)
        self._why = graph.plan.pinned if graph.plan else {}
        float_inputs = {
            layer.op.name: Scheme(weights.format)
            for layer in all_layers(graph)
            if planner.scheme.activations and layer.takes_bias and (weights := layer.weight_quantizer)
            and not isinstance(layer.input.quantizer, ActivationQuantizer) and not planner.scheme.dynamic
        }  # fmt: skip
        self.held: Raised = float_inputs | {op.name: own for op, own in overridden.items()} | dict.fromkeys(self._why)
        self._widened = {
            layer.op.name: Scheme(weights.format)
            for layer in all_layers(graph)
            if not planner.scheme.activations and layer.takes_bias and (weights := layer.weight_quantizer)
            and weights.format.bits > planner.scheme.weights.bits
        }  # fmt: skip

    def raised(self, layers: Raised, why: str) -> Graph:
        """Placed afresh. What refinement found is kept for each quantizer that stays."""
        if not layers:
            return self._graph
        graph = self.in_float._fork()
        chosen = {graph.operations[name]: scheme for name, scheme in {**self._widened, **self.held, **layers}.items()}
        self._planner.place(graph, chosen, self._why | dict.fromkeys(layers, why))
        old, new = _by_role(self._graph), _by_role(graph)
        if any(role not in old and isinstance(quantizer, GridQuantizer) for role, quantizer in new.items()):
            recalibrate(graph, self._feeds, keeps_unreached=True)
        for role in new.keys() & old.keys():
            new[role].load_state_dict(old[role].state_dict(), assign=True)
            if isinstance(weight := new[role], WeightQuantizer):
                weight.paired = bool(old[role].paired)
        make_room_for_biases(all_layers(graph))
        return graph


def cheapest_first(graph: Graph, noise: Mapping[Move, float], held: Collection[str] = ()) -> Iterator[Move]:
    """Ever larger sets of layers, by the noise that raising them removes for its cost."""
    costs = {op: cost_in_float(own) for op, own in quantized_layers(graph).items()}
    left = {move: own for move, own in noise.items() if not any(op.name in held for op in move)}
    raised = frozenset[Operation]()

    def worth(move: Move) -> float:
        return sum(own for other, own in left.items() if other <= raised | move) / sum(
            costs[op] for op in move - raised
        )

    while left:
        raised |= max(left, key=worth)
        left = {move: own for move, own in left.items() if not move <= raised}
        yield raised


def _by_role(graph: Graph) -> dict[tuple[object, ...], nn.Module]:
    """Each quantizer under a key that another placement gives it again only if its state still applies."""
    found: dict[tuple[object, ...], nn.Module] = {}
    for site in input_sites(graph):
        found[site.inputs[0].name, site.quantizer.format] = site.quantizer  # type: ignore[union-attr,assignment]
    for layer in all_layers(graph):
        if weight := layer.weight_quantizer:
            found[role := (layer.op.name, layer.weight_port, weight.format)] = weight
            if isinstance(bias := layer.bias_quantizer, BiasQuantizer):
                found[*role, "bias"] = bias
    return found
