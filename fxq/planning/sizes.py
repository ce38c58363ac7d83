"""The bytes of a planned graph's file."""

import math

from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.numerics.formats import Format
from fxq.planning.work import size

_NODE_BYTES, _QUANTIZER_BYTES = 250, 450  # of the nodes and names that a file has for each


def planned_bytes(graph: Graph) -> float:
    """A few too many. Weights that are tied count once."""
    stored = {layer.weight: weight_bytes(layer) for layer in all_layers(graph) if layer.weight_quantizer}
    parameters = (variable for variable in graph.variables.values() if variable.is_parameter)
    nodes = sum(_QUANTIZER_BYTES if op.quantizer else _NODE_BYTES for op in graph.operations.values())
    nodes += sum(8 * layer.channels for layer in all_layers(graph) if layer.op._choice.bias_bits)  # the bias's scales
    return nodes + sum(stored.get(variable, size(variable) * variable.dtype.itemsize) for variable in parameters)


def float_bytes(graph: Graph) -> float:
    nodes = _NODE_BYTES * sum(not op.quantizer for op in graph.operations.values())
    return nodes + sum(4 * size(variable) for variable in graph.variables.values() if variable.is_parameter)


def weight_bytes(layer: Layer, format: Format | None = None) -> float:
    """With its scales and zero points, in `format` or else as it is."""
    choice, format = layer.op._choice, format or layer.weight_quantizer.format  # type: ignore[union-attr]
    may_pack = not choice.kernel or layer.op.graph._plan.backend._packs_weights
    bits = max(4 if may_pack else 8, 2 ** math.ceil(math.log2(format.bits)))
    # A packed kernel has a scale for each block of its input, whatever the weight's granularity.
    blocks = (used.format.block for used in choice.inputs if used and used.kind == "dynamic")
    block = format.block or next(blocks, None)
    scales = size(layer.weight) / block if block else layer.weight.shape[layer.weight_axis]
    return size(layer.weight) * bits / 8 + scales * (4 + (0 if format.symmetric and block else bits / 8))
