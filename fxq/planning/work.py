"""Roughly what operations take, in the time of one product in float.

The figures are from ONNX Runtime's profiles on x86 without VNNI, where integers gain the least.
"""

import math

from fxq.ir.layers import Layer, layers_of
from fxq.ir.operators import CLAMPS
from fxq.ir.views import Operation, Owner, Variable

USUAL_COST = 0.55  # of an integer kernel, over float's
FLOAT_VALUE = 24  # for an operator to write one
CONVERSION = 28  # of one value between float and integers, which in a CNN also changes its layout


def example_samples(graph: Owner) -> int:
    """How many samples the shapes of the graph's variables are for."""
    shape = graph._signature.inputs[0].shape
    return (shape[0] or 1) if shape and not graph._signature.parameters.image_by_image else 1


def size(variable: Variable) -> int:
    """For the example batch, as is all here."""
    return math.prod(length or 1 for length in variable.shape)


def products(layer: Layer) -> int:
    if layer.kind == "embedding":
        return 0
    return size(layer.op.output) * size(layer.weight) // layer.weight.shape[layer.weight_axis]


def rows_of_a_sample(layer: Layer) -> float:
    """The positions at which it applies its weight."""
    return products(layer) / max(1, size(layer.weight) * example_samples(layer.op.graph))


def work_in_float(op: Operation) -> int:
    """A clamp is free, since the kernel before it applies it."""
    return sum(map(products, layers_of(op))) + (0 if op.type in CLAMPS else FLOAT_VALUE * size(op.output))
