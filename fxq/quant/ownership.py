"""Which layers each quantizer is there for."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.ir.views import Operation
from fxq.numerics.quantizers import ActivationQuantizer, DynamicQuantizer

Move = frozenset[Operation]


def quantizers_by_move(graph: Graph) -> dict[Move, set[nn.Module]]:
    """For each set of layers, the quantizers that go once all of them are raised. Those of biases are left out."""
    graph._adopt(graph.plan)
    layers = quantized_layers(graph)
    groups: dict[Move, set[Any]] = {Move([op]): {layer.weight_quantizer for layer in own} for op, own in layers.items()}
    for site in input_sites(graph):
        needers, writer = set(readers_of(site, layers)), nearest_writer(site, layers)
        ends_kernel = writer and writer._choice.requantizes and site.parents[0].name in writer._choice.operations
        if writer and (not needers or ends_kernel):
            needers.add(writer)
        if needers:
            groups.setdefault(Move(needers), set()).add(site._operator)
    return groups


def quantized_layers(graph: Graph) -> dict[Operation, list[Layer]]:
    """The user's own. A helper goes with the layer before it."""
    found = defaultdict(list)
    for layer in all_layers(graph):
        if layer.weight_quantizer and not layer.is_helper:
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
