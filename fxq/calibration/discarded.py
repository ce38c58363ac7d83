"""The values that an activation function discards. A range need not cover them."""

import math
from collections.abc import Callable

from torch import Tensor

from fxq.ir.layers import layer_of, unquantized
from fxq.ir.operators import CLAMPS
from fxq.ir.queries import clamp_bounds
from fxq.ir.views import Operation, Variable, passes_scale
from fxq.numerics.quantizers import ActivationQuantizer
from fxq.planning import masks

Bound = Tensor | float

# Beyond these inputs a function is flat, or within 1e-3 of it.
_FLAT_BEYOND = {
    "gelu": (-4.0, math.inf),
    "hardsigmoid": (-3.0, 3.0),
    "hardswish": (-3.0, math.inf),
    "mish": (-10.0, math.inf),
    "silu": (-10.0, math.inf),
    "tanh": (-5.0, 5.0),
}
_OF_AN_INTEGER_SIGMOID = 6.5  # from here on, its 8 bits are all 0 or all 1
_OF_A_GATE = 8.0
_ALL = -math.inf, math.inf


def useful_range(variable: Variable) -> tuple[Bound, Bound]:
    """Beyond these, the values of `variable` make no difference. A tensor has a bound for each channel."""
    readers = variable.consumers
    if variable.is_output or not readers:
        return _ALL
    if len(readers) == 2 and (product := next((op for op in readers if op.type == "mul"), None)):
        gate = next(op for op in readers if op != product)
        if (floor := _closing_point(gate, product)) is not None:
            return floor, math.inf
    if len(readers) > 1 or (op := readers[0]).inputs[0] != variable:
        return _ALL
    if op.type == "sigmoid" and _has_8_bits(op):
        return -_OF_AN_INTEGER_SIGMOID, _OF_AN_INTEGER_SIGMOID
    if op.type == "sigmoid" and (factor := op.output.sole_consumer) and factor._is_helper:
        return -_OF_A_GATE, _OF_A_GATE
    if op.type in ("maximum", "minimum") and op._choice.kernel and (bound := unquantized(op["other"])).is_constant:
        least, most = (float(end) for end in bound.value.aminmax())
        low, high = useful_range(node.output) if (node := op.output.sole_consumer) and node.quantizer else _ALL
        if isinstance(low, float) and isinstance(high, float):
            return (max(low, least), high) if op.type == "maximum" else (low, min(high, most))
    if passes_scale(op) and len(op.outputs) == 1:
        low, high = useful_range(op.output)
        return (low, high) if isinstance(low, float) else _ALL
    return _FLAT_BEYOND.get(op.type, _ALL)


def coverable_range(node: Operation) -> tuple[float, float]:
    """A quantizer's range ends within these."""
    low, high = useful_range(node.output)
    # The kernel absorbs an equalized ReLU6 only if the range ends below the bound of every channel.
    if (clamp := node.inputs[0].producer) and clamp.type == "clamp" and clamp.name in node.graph._transforms:
        high = min(float(high), float(clamp["max"].value.amin()))
    return float(low.amin()) if isinstance(low, Tensor) else low, float(high)


def without_masks(variable: Variable) -> Callable[[Tensor], Tensor]:
    """From the values of a variable that is quantized, those that its range must cover."""
    node = next((op for op in variable.consumers if isinstance(op.quantizer, ActivationQuantizer)), None)
    if node and (axis := masks.softmax_axis(variable)) is not None:
        bits, may_be_masked = node._operator.format.bits, masks.may_be_masked(variable)
        return lambda scores: masks.telling_scores(scores, axis, bits, may_be_masked=may_be_masked)
    is_mask = node and masks.only_softmax_reads(variable) and any(op._choice.kernel for op in node.children)
    return lambda values: values.clamp(min=masks.MASKED) if is_mask else values


def gate_factor(product: Operation) -> Operation | None:
    """The helper that rescales the gate of a `mul`."""
    sources = (unquantized(factor).producer for factor in product.inputs if product.type == "mul")
    return next((op for op in sources if op and op._is_helper and op.type == "mul"), None)


def gate_of(product: Operation) -> Variable | None:
    """The factor of a `mul` that a sigmoid or a clamp holds within 0 and 1."""
    for factor in product.inputs if len(set(product.inputs)) == 2 else ():
        op = factor.producer
        while op and (op.quantizer or passes_scale(op)):
            op = op.inputs[0].producer
        if op and (op.type in ("sigmoid", "hardsigmoid") or (op.type in CLAMPS and clamp_bounds(op) == (0, 1))):
            return factor
    return None


def _closing_point(first: Operation, product: Operation) -> Bound | None:
    """Below which input a gate that starts at `first`, and ends in `product`, is shut."""
    helper = layer if (layer := layer_of(first)) and layer.is_helper else None
    way = [first.output.sole_consumer if helper else first]
    while (last := way[-1]) and last != product and last.type in ("quantize", "sigmoid", "clamp"):
        way.append(last.output.sole_consumer)
    functions = [op for op in way[:-1] if op and not op.quantizer]
    if last != product or len(functions) != 1 or gate_of(product) is None:
        return None
    shut = -_OF_AN_INTEGER_SIGMOID if functions[0].type == "sigmoid" else 0.0
    if functions[0].type == "sigmoid" and not _has_8_bits(functions[0]):
        return None
    if helper is None or helper.bias is None:
        return shut
    gains = helper.weight.value[:, 0]
    return ((shut - helper.bias.value.view_as(gains)) / gains).where(gains > 0, -math.inf)


def _has_8_bits(op: Operation) -> bool:
    node = op.output.sole_consumer
    return op._choice.requantizes and node is not None and node.type == "quantize" and node._operator.format.bits <= 8
