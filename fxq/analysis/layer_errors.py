"""The error that each layer causes by itself."""

from collections.abc import Sequence

from torch import Tensor

from fxq.execution.executor import Executor, Values, release_weights
from fxq.execution.feeds import Feed
from fxq.execution.frontier import Frontier
from fxq.execution.meter import ErrorMeter, thinned
from fxq.ir.graph import Graph
from fxq.ir.layers import all_layers
from fxq.ir.views import Operation


def layer_sqnrs(graph: Graph, feeds: Sequence[Feed]) -> list[tuple[str, float]]:
    """For each quantized layer, worst first, the SQNR of its output when only its own inputs are quantized."""
    frontier, found = Frontier(graph, feeds), []
    for op in dict.fromkeys(layer.op for layer in all_layers(graph) if layer.weight_quantizer):
        frontier.run_until(op)
        meter = ErrorMeter()
        for held, feed in zip(frontier.values, frontier.feeds, strict=True):
            rounded = Values({own: own.quantizer(held[own]) if own.quantizer else held[own] for own in op.inputs})
            meter.add(*(_result(frontier.executor, op, values, feed) for values in (Values(held), rounded)))
        release_weights(op.parents)
        found.append((op.module or op.name, meter.error().sqnr))
    return sorted(found, key=lambda pair: pair[1])


def _result(executor: Executor, op: Operation, values: Values, feed: Feed) -> list[Tensor]:
    seen: list[Tensor] = []
    executor.advance(values, feed, [op], {op.output: lambda result, own: seen.append(thinned(result, own))})
    return seen
