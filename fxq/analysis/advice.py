"""Overrides that were measured to help."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fxq.errors import some
from fxq.execution.executor import Executor
from fxq.execution.feeds import Feed
from fxq.execution.reference import Reference
from fxq.ir.graph import Graph
from fxq.numerics.quantizers import Quantizer
from fxq.passes.rescue import ruinous_layers
from fxq.planning.ownership import Move, quantized_layers, quantizers_by_move
from fxq.planning.work import products

_MOST_LAYERS = 5
_LEAST_GAIN_DB = 1.0


@dataclass(frozen=True)
class Advice:
    """`gain` is the worst figure's, in dB, and `cost` is the share of the model's products that would be float."""

    overrides: dict[str, str]
    gain: float
    cost: float

    @property
    def helps(self) -> bool:
        return self.gain >= _LEAST_GAIN_DB

    def __str__(self) -> str:
        if not self.helps:
            return f"keeping {some(self.overrides)} float does not help"
        return f"overrides={self.overrides} gains {self.gain:.1f} dB, with {self.cost:.0%} of the products in float"


def measured_advice(graph: Graph, feeds: Sequence[Feed], noise: Mapping[Move, float]) -> Advice | None:
    """What it gains to switch off the quantizers of the layers that `noise` blames. None if there is nothing to try."""
    if (plan := graph.plan) and not plan.backend._has_float:
        return None
    layers = quantized_layers(graph)
    unnamed = [op.name for op in layers if not op.module]
    move = ruinous_layers(noise, unnamed, lambda own: len(own) <= min(_MOST_LAYERS, len(layers) - 1))
    move = Move(op for op in layers if op.module in {own.module for own in move})  # an override covers a whole module
    if not move or len(move) == len(layers):
        return None
    gone = {own for other, group in quantizers_by_move(graph).items() if other <= move for own in group}
    gone |= {layer.bias_quantizer for op in move for layer in layers[op] if layer.bias_quantizer}
    acting, reference = {own for own in graph.modules() if isinstance(own, Quantizer)}, Reference(graph, feeds)
    before, after = (
        min(error.worst_db for error in reference.errors(Executor(graph, quantized=quantizers).run(feeds)))
        for quantizers in (acting, acting - gone)
    )
    work = {op: sum(map(products, own)) for op, own in layers.items()}
    return Advice(
        {op.module: "float" for op in sorted(move)},
        after - before,
        sum(work[op] for op in move) / max(1, sum(work.values())),
    )
