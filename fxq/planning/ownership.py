"""Which layers each quantizer is there for."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import nn

from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.ir.views import Operation
from fxq.numerics.quantizers import ActivationQuantizer, DynamicQuantizer


def quantizer_nodes_by_layer(graph: Graph) -> dict[Operation, list[Operation]]:
    """An activation's quantizer belongs to the layers that read it or, if none does, to the one that wrote it."""
    layers = quantized_layers(graph)
    found: dict[Operation, list[Operation]] = {op: [] for op in layers}
    for node in input_quantizer_nodes(graph):
        later = (op for op in node.downstream() if op in layers)
        for op in readers_of(node, layers) or [_nearest_writer(node, layers) or next(later, next(iter(layers)))]:
            found[op].append(node)
    return found


def quantized_layers(graph: Graph) -> dict[Operation, list[Layer]]:
    """The user's. A helper goes with the layer before it."""
    found = defaultdict(list)
    for layer in all_layers(graph):
        if layer.weight_quantizer and not layer.is_helper:
            found[layer.op].append(layer)
    return dict(found)


def stored_quantizers(layers: Sequence[Layer]) -> set[nn.Module]:
    """Those of weights and biases."""
    return {stored for layer in layers for stored in (layer.weight_quantizer, layer.bias_quantizer) if stored}


def input_quantizer_nodes(graph: Graph) -> list[Operation]:
    return [op for op in graph.operations.values() if isinstance(op.quantizer, ActivationQuantizer | DynamicQuantizer)]


def readers_of(node: Operation, layers: Mapping[Operation, list[Layer]]) -> list[Operation]:
    """The layers whose input lies on the grid of `node`."""
    found, waiting = [], node.children
    while waiting:
        if (op := waiting.pop()) in layers:
            found += [op] if layers[op][0].input.quantizer is node.quantizer else []
        elif not op.quantizer and op.output.quantizer is node.quantizer:
            waiting += op.children
    return found


def _nearest_writer(node: Operation, layers: Mapping[Operation, list[Layer]]) -> Operation | None:
    """The latest layer upstream of `node`."""
    op: Operation | None = node
    while op and op not in layers:
        op = max(op.parents, default=None)
    return op
