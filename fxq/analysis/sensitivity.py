"""The error at the model's output that some quantizers cause when no other acts."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

from torch import nn

from fxq._support.progress import track
from fxq.execution.feeds import Feed
from fxq.execution.frontier import Frontier
from fxq.execution.meter import Error
from fxq.execution.reference import Reference
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.ir.views import Operation
from fxq.numerics.quantizers import ActivationQuantizer, DynamicQuantizer

K = TypeVar("K", bound=Hashable)


def errors_alone(graph: Graph, feeds: Sequence[Feed], groups: Mapping[K, set[nn.Module]]) -> dict[K, Error]:
    """For each group of quantizers. What lies before a group is computed once for all."""
    reference, frontier = Reference(graph, feeds), Frontier(graph, feeds)
    steps = frontier.executor.steps
    first_step: dict[object, int] = {op.quantizer: index for index, op in reversed(list(enumerate(steps)))}
    starts = {key: min(map(first_step.__getitem__, group), default=0) for key, group in groups.items()}
    found = {}
    for key in track(sorted(starts, key=starts.__getitem__), "Measuring layers"):
        frontier.run_until(steps[starts[key]])
        found[key] = reference.error(frontier.fork(groups[key]).finish())
    return found


def quantized_layers(graph: Graph) -> dict[Operation, list[Layer]]:
    found = defaultdict(list)
    for layer in all_layers(graph):
        if layer.weight_quantizer:
            found[layer.op].append(layer)
    return dict(found)


def stored_quantizers(layers: Sequence[Layer]) -> set[nn.Module]:
    """Those of weights and biases."""
    return {own for layer in layers for own in (layer.weight_quantizer, layer.bias_quantizer) if own}


def input_sites(graph: Graph) -> list[Operation]:
    return [op for op in graph.operations.values() if isinstance(op.quantizer, ActivationQuantizer | DynamicQuantizer)]


def readers_of(site: Operation, layers: Mapping[Operation, list[Layer]]) -> list[Operation]:
    """The layers whose input lies on the grid of `site`."""
    found, waiting = [], site.children
    while waiting:
        if (op := waiting.pop()) in layers:
            found += [op] if layers[op][0].input.quantizer is site.quantizer else []
        elif not op.quantizer and op.output.quantizer is site.quantizer:
            waiting += op.children
    return found


def nearest_writer(site: Operation, layers: Mapping[Operation, list[Layer]]) -> Operation | None:
    """The latest layer upstream of `site`."""
    op: Operation | None = site
    while op and op not in layers:
        op = max(op.parents, default=None)
    return op
