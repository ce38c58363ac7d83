"""What more precision would gain and cost: the allocator's next upgrades, for a report or a warning."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from fxq.errors import some
from fxq.execution.batches import Batch
from fxq.execution.executor import Executor
from fxq.execution.meter import decibels
from fxq.execution.reference import Reference
from fxq.ir.graph import Graph
from fxq.ir.plan import Choice
from fxq.numerics.quantizers import Quantizer
from fxq.planning.costs import latency, telling_shares
from fxq.planning.ownership import input_quantizer_nodes, quantized_layers, readers_of, stored_quantizers
from fxq.planning.sizes import planned_bytes
from fxq.planning.upgrades import Noise, Upgrade, upgrades

_WORTHWHILE_DB, _LEAST_GAIN_DB = 3.0, 1.0


@dataclass(frozen=True)
class Point:
    """One choice of precision.

    Attributes:
        sqnr: the worst figure, in dB. Beyond the model's own point it is predicted.
        latency: the expected share of float's, or None where the target's costs are not known.
        megabytes: the expected size.
    """

    sqnr: float
    latency: float | None
    megabytes: float


@dataclass(frozen=True)
class Advice:
    """`gain` is the worst figure's, in dB."""

    overrides: dict[str, str]
    gain: float

    @property
    def helps(self) -> bool:
        return self.gain >= _LEAST_GAIN_DB

    def __str__(self) -> str:
        if not self.helps:
            return f"keeping {some(self.overrides)} float does not help"
        return f"overrides={self.overrides} gains {self.gain:.1f} dB"


def next_upgrades(graph: Graph, noise: Noise) -> list[Upgrade]:
    return upgrades(graph, noise, (), next(iter(telling_shares(graph)), 1.0), for_speed=False)


def curve(graph: Graph, noise: Noise, sqnr: float) -> list[Point]:
    """The model as it is, with that figure, and then after each upgrade."""
    is_timed, total = bool(telling_shares(graph)), sum(noise.values())
    time, size, left = latency(graph) if is_timed else 0.0, planned_bytes(graph), total
    points = [Point(sqnr, time if is_timed else None, size / 1e6)]
    for upgrade in (upgrade for upgrade in next_upgrades(graph, noise) if upgrade.noise):
        time, size, left = time + upgrade.time, size + upgrade.size, left - upgrade.noise
        if left > 1e-4 * total:  # beyond that, the prediction says nothing
            points.append(Point(sqnr + decibels(left / total), time if is_timed else None, size / 1e6))
    return points


def measured_advice(graph: Graph, batches: Sequence[Batch], noise: Noise) -> Advice | None:
    """What it gains to keep float the layers of the first upgrades. None if there is nothing to try."""
    assert graph.plan is not None
    layers, ranked = quantized_layers(graph), next_upgrades(graph, noise)
    enough = sum(noise.values()) * (1 - 10 ** (-_WORTHWHILE_DB / 10))
    count = sum(removed < enough for removed in itertools.accumulate(upgrade.noise for upgrade in ranked)) + 1
    names = {name for upgrade in ranked[:count] for name in upgrade.operations}
    modules = dict.fromkeys(op.module for op in layers if op.name in names and op.module)
    raised = {op for op in layers if op.module in modules}  # an override covers a whole module
    if not graph.plan.backend._has_float or not 0 < len(raised) < len(layers):
        return None
    gone = {quantizer for op in raised for quantizer in stored_quantizers(layers[op])}
    for node in input_quantizer_nodes(graph):
        choice = writer._choice if (writer := node.inputs[0].producer) else Choice()
        writers = (op for op in layers if choice.requantizes and op.name in choice.operations)
        if (ends := {*readers_of(node, layers), *writers}) and ends <= raised:
            gone.add(node._operator)
    acting, reference = (
        {module for module in graph.modules() if isinstance(module, Quantizer)},
        Reference(graph, batches),
    )
    before, after = (
        min(error.worst_db for error in reference.errors(Executor(graph, quantized=quantizers).run(batches)))
        for quantizers in (acting, acting - gone)
    )
    return Advice(dict.fromkeys(modules, "float"), after - before)
