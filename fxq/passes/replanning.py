"""Giving some operations of a refined graph other formats, without losing what refinement found."""

import bisect
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn

from fxq.calibration.calibrator import recalibrate
from fxq.errors import some
from fxq.execution.batches import Batch
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers, layers_of
from fxq.ir.views import Operation
from fxq.numerics.quantizers import BiasQuantizer, DynamicQuantizer, WeightQuantizer
from fxq.planning.insertion import without_quantizers
from fxq.planning.overrides import Overrides, resolve_overrides
from fxq.planning.ownership import input_quantizer_nodes
from fxq.planning.planner import Planner
from fxq.planning.schemes import Scheme, name_of
from fxq.planning.upgrades import FLOAT, Upgrade, upgraded
from fxq.planning.work import size

Assignment = Mapping[str, Scheme | None]  # by the name of the operation; None stands for float

FOR_ACCURACY, FOR_SPEED = "for accuracy", "for speed"
_CACHED_WEIGHTS = 1 << 18  # so many stay in a core's cache in float, and are multiplied as fast as packed ones


@dataclass(frozen=True)
class Request:
    """What a graph is planned from.

    Attributes:
        overrides: the user's.
        schemes: those that the allocator has chosen so far.
        reasons: why the operations among those that compute in float do so.
    """

    planner: Planner
    overrides: Overrides | None
    schemes: Assignment = field(default_factory=dict)
    reasons: Mapping[str, str] = field(default_factory=dict)


class Replanner:
    """For a graph that was planned from `request`.

    Attributes:
        held: the operations that no upgrade may touch, since the user or the back end has settled them.
    """

    def __init__(self, graph: Graph, request: Request) -> None:
        assert graph.plan is not None
        self._graph, self._request, self._planner, self._pinned = graph, request, request.planner, graph.plan.pinned
        overridden = self._overridden() if request.overrides else {}
        layers = {layer.op.name: self._scheme_of(layer) for layer in all_layers(graph) if layer.weight_quantizer}
        in_float = [name for name in self._pinned if name not in layers]
        self.held = {*overridden, *in_float}
        surviving = {name: scheme for name, scheme in request.schemes.items() if name in graph.operations}
        self._schemes = layers | surviving | overridden | dict.fromkeys(in_float)

    @functools.cached_property
    def in_float(self) -> Graph:
        return without_quantizers(self._graph)

    def assignment(self, upgrades: Iterable[Upgrade]) -> Assignment:
        """The schemes of the operations that `upgrades` touch."""
        schemes: dict[str, Scheme | None] = {}
        for upgrade in upgrades:
            for name in upgrade.operations:
                before = schemes.get(name, self._schemes.get(name, self._planner.scheme))
                schemes[name] = upgraded(self._planner.backend, self._graph.operations[name], before, upgrade)
        return schemes

    def extended(self, upgrades: Sequence[Upgrade], reason: str) -> Request:
        """The request for a fresh graph that has these upgrades too."""
        schemes = {**self._request.schemes, **self.assignment(upgrades)}
        return dataclasses.replace(self._request, schemes=schemes, reasons=self._reasons(upgrades, reason))

    def runnable(self, upgrades: list[Upgrade]) -> list[Upgrade]:
        """The leading ones, up to that after which nothing would be quantized."""
        layers = [layer.op.name for layer in all_layers(self._graph) if not layer.is_helper]

        def leaves_nothing(count: int) -> bool:
            return not any(map({**self._schemes, **self.assignment(upgrades[:count])}.get, layers))

        return upgrades[: bisect.bisect(range(1, len(upgrades) + 1), False, key=leaves_nothing)]

    def notes(self, upgrades: Sequence[Upgrade]) -> list[str]:
        """For the summary."""
        raised, groups = self.assignment(upgrades), defaultdict(list)
        for name, op in self._graph.operations.items():
            if (scheme := raised.get(name)) and layers_of(op) and not op._is_helper:
                groups[name_of(scheme)].append(op.module or name)
        return [f"Raised to {scheme} ({FOR_ACCURACY}): {some(names)}" for scheme, names in groups.items()]

    def replanned(self, upgrades: Sequence[Upgrade], batches: Sequence[Batch]) -> Graph:
        """Each quantizer that stays keeps its state, and new ones are calibrated on `batches`."""
        graph, raised = self.in_float._fork(), self.assignment(upgrades)
        schemes = {graph.operations[name]: scheme for name, scheme in {**self._schemes, **raised}.items()}
        self._planner.place(graph, schemes, self._reasons(upgrades, FOR_ACCURACY))
        old, new = _by_role(self._graph), _by_role(graph)
        for role in new.keys() & old.keys():
            new[role].load_state_dict(old[role].state_dict(), assign=True)
            if isinstance(weight := new[role], WeightQuantizer):
                weight.paired = bool(old[role].paired)
        settled = {new[role] for role in new.keys() & old.keys()}
        settled |= {module for module in graph.modules() if isinstance(module, DynamicQuantizer)}
        recalibrate(graph, batches, settled=settled)
        return graph

    def _overridden(self) -> dict[str, Scheme | None]:
        resolved = resolve_overrides(self.in_float, self._request.overrides, self._planner.backend)
        self.in_float._notes = list(self._graph._notes)  # which already tell of those without effect
        return {op.name: scheme for op, scheme in resolved.items()}

    def _reasons(self, upgrades: Iterable[Upgrade], reason: str) -> dict[str, str]:
        """For all that computes in float after `upgrades`. A large matrix stays on a kernel for packed weights."""
        reasons = {
            name: FOR_SPEED if upgrade.of_weights and upgrade.time < 0 else reason
            for upgrade in upgrades
            for name in upgrade.operations
            if upgrade.bits == FLOAT and (upgrade.of_weights or not _is_large(self._graph.operations[name]))
        }
        return {**reasons, **self._request.reasons, **self._pinned}

    def _scheme_of(self, layer: Layer) -> Scheme:
        weights, source = (layer.op._choice.inputs[port] for port in (layer.weight_port, layer.input_port))
        assert weights is not None
        scheme = dataclasses.replace(self._planner.scheme, weights=weights.format)
        if layer.kind in ("embedding", "recurrent") or not scheme.activations:
            return scheme
        if source is None or source.format.has_integer_blocks:
            return Scheme(weights.format)
        return dataclasses.replace(scheme, activations=source.format, dynamic=source.kind == "dynamic")


def _is_large(op: Operation) -> bool:
    return any(layer.kind == "linear" and size(layer.weight) > _CACHED_WEIGHTS for layer in layers_of(op))


def _by_role(graph: Graph) -> dict[tuple[object, ...], nn.Module]:
    """Each quantizer under a key that another plan gives it again only if its state still applies."""
    found: dict[tuple[object, ...], nn.Module] = {}
    for node in input_quantizer_nodes(graph):
        found[node.inputs[0].name, node._operator.format] = node._operator
    for layer in all_layers(graph):
        if weight := layer.weight_quantizer:
            found[role := (layer.op.name, layer.weight_port, weight.format)] = weight
            if isinstance(bias := layer.bias_quantizer, BiasQuantizer):
                found[*role, "bias"] = bias
    return found
