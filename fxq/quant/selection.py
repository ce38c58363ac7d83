"""Which layers are quantized, and to what."""

import dataclasses
import math
from collections.abc import Mapping

from fxq.errors import FxqError
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.ir.views import Operation
from fxq.targets.schemes import Scheme, at_edge

# A table of positions or token types touches every token and saves next to nothing.
_SMALLEST_TABLE_SHARE = 0.01


def select_schemes(graph: Graph, scheme: Scheme, overridden: Mapping[Operation, Scheme | None]) -> dict[Layer, Scheme]:
    """The scheme of each layer to quantize. The others get the reason why not."""
    layers = all_layers(graph)
    total = sum(math.prod(weight.shape) for weight in {layer.weight for layer in layers})
    edges = _edge_operations(graph, layers)
    schemes = {}
    for layer in layers:
        is_table = layer.kind == "embedding"
        chosen = overridden.get(layer.op, at_edge(scheme) if is_table or layer.op in edges else scheme)
        if chosen is None:
            layer.op._node.meta["float_reason"] = "overridden"
        elif not layer.weight.is_parameter:
            layer.op._node.meta["float_reason"] = "its weight is computed from much smaller ones"
        elif is_table and layer.op not in overridden and math.prod(layer.weight.shape) < _SMALLEST_TABLE_SHARE * total:
            layer.op._node.meta["float_reason"] = "a table of under 1% of the weights"
        else:
            schemes[layer] = _fitted(chosen, layer)
    if not schemes:
        cause = "overrides keep every layer float" if layers else "it runs no convolution, linear or embedding layer"
        way_out = "Leave some layers to be quantized" if layers else "Check that this is the model you meant"
        raise FxqError(f"There is nothing to quantize in {graph.name}: {cause}. {way_out}.")
    return schemes


def _edge_operations(graph: Graph, layers: list[Layer]) -> set[Operation]:
    """The first layer, and each from which no other follows."""
    weighted = dict.fromkeys(layer.op for layer in layers if layer.kind != "embedding")
    followed: set[Operation] = set()
    for op in reversed(list(graph.operations.values())):
        if op in weighted or op in followed:
            followed.update(op.parents)
    return {*list(weighted)[:1], *(op for op in weighted if op not in followed)}


def _fitted(scheme: Scheme, layer: Layer) -> Scheme:
    if scheme.weights.block and layer.kind not in ("linear", "embedding"):
        scheme = dataclasses.replace(scheme, weights=dataclasses.replace(scheme.weights, granularity="channel"))
    # Indices are never quantized, and a recurrent layer computes in float whatever its input.
    return Scheme(scheme.weights) if layer.kind in ("embedding", "recurrent") else scheme
