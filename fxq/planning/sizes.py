"""The bytes of a planned graph's file."""

import math
from dataclasses import dataclass

from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.ir.views import Owner
from fxq.numerics.formats import Format
from fxq.planning.work import size

_EXTENSION = "fxq.sizes"


@dataclass(frozen=True)
class Sizes:
    """The most bytes that each part of a back end's file takes. The defaults are those of ONNX.

    Attributes:
        operation: its node and names.
        quantizer: likewise.
        parameter: its entry in a table of contents, and its padding.
        float_weight: each value of a layer's weight that is not quantized.
    """

    operation: int = 250
    quantizer: int = 450
    parameter: int = 0
    float_weight: int = 4

    def structure(self, graph: Graph) -> float:
        """All but the values of its tensors."""
        nodes = sum(self.quantizer if op.quantizer else self.operation for op in graph.operations.values())
        return nodes + self.parameter * sum(variable.is_parameter for variable in graph.variables.values())

    def weight(self, layer: Layer, format: Format) -> float:
        """With its scales and zero points."""
        choice = layer.op._choice
        may_pack = not choice.kernel or layer.op.graph._plan.backend._packs_weights
        bits = max(4 if may_pack else 8, 2 ** math.ceil(math.log2(format.bits)))
        # A packed kernel has a scale for each block of its input, whatever the weight's granularity.
        blocks = (used.format.block for used in choice.inputs if used and used.kind == "dynamic")
        block = format.block or next(blocks, None)
        scales = size(layer.weight) / block if block else layer.weight.shape[layer.weight_axis]
        return size(layer.weight) * bits / 8 + scales * (4 + (0 if format.symmetric and block else bits / 8))


def planned_bytes(graph: Graph) -> float:
    """A few too many. Weights that are tied count once."""
    layers = all_layers(graph)
    stored = {layer.weight: float_weight_bytes(layer) for layer in layers}
    stored |= {layer.weight: weight_bytes(layer) for layer in layers if layer.weight_quantizer}
    parameters = (variable for variable in graph.variables.values() if variable.is_parameter)
    values = sum(stored.get(variable, size(variable) * variable.dtype.itemsize) for variable in parameters)
    values += sum(8 * layer.channels for layer in layers if layer.op._choice.bias_bits)  # the bias's scales
    return values + _sizes(graph).structure(graph) + graph.extensions.get(_EXTENSION, {}).get("metadata", 0)


def float_bytes(graph: Graph) -> float:
    nodes = _sizes(graph).operation * sum(not op.quantizer for op in graph.operations.values())
    return nodes + sum(4 * size(variable) for variable in graph.variables.values() if variable.is_parameter)


def weight_bytes(layer: Layer, format: Format | None = None) -> float:
    """In `format`, or else as it is quantized."""
    return _sizes(layer.op.graph).weight(layer, format or layer.weight_quantizer.format)  # type: ignore[union-attr]


def float_weight_bytes(layer: Layer) -> float:
    return _sizes(layer.op.graph).float_weight * size(layer.weight)


def reserve(graph: Graph, metadata_bytes: float, max_bytes: float | None) -> None:
    """Note what the file holds beside the graph, such as a tokenizer, and the limit that it must keep with that."""
    if metadata_bytes:
        graph.extensions[_EXTENSION] = {"metadata": metadata_bytes, "limit": max_bytes}


def size_limit(graph: Graph) -> float:
    """For a writer that may be given larger metadata than there was room reserved for."""
    return graph.extensions.get(_EXTENSION, {}).get("limit") or math.inf


def _sizes(graph: Owner) -> Sizes:
    return graph.plan.backend._sizes if graph.plan and graph.plan.backend else Sizes()
