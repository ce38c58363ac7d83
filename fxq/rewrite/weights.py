"""What the rules that uncover a weight have in common.

They decompose its operator into `linear`, `matmul` or `embedding`, and rearrange the weight by operations on
constants, so that gradients reach the user's parameter.
"""

from collections.abc import Sequence
from typing import Any

from torch import nn

from fxq.ir.layers import is_weight
from fxq.ir.views import Operation, Variable
from fxq.rewrite.pattern import call


def is_learned(variable: Variable) -> bool:
    """Whether a weight stems from a parameter. Filter banks and tables of angles are buffers, and must stay exact."""
    if not is_weight(variable):
        return False
    sources = (variable, *(source for op in variable.upstream() for source in op.inputs))
    return any(source.is_parameter and isinstance(source.value, nn.Parameter) for source in sources)


def add_layer(original: Operation, type: str, first: Variable, *inputs: Any, **attrs: Any) -> Variable:
    """The output of a new layer. It stands where `original` does, since checkpoints number quantizers in order."""
    layer = original.graph.add_operation(type, [first, *inputs], **attrs)
    layer._origin["decomposed"] = True
    layer._move_before(original)
    return layer.output


def size_of(variable: Variable, axis: int) -> Variable:
    """Read on each call, since the axis may be dynamic."""
    return call("sym_size", variable, axis)


def permuted(variable: Variable, order: Sequence[int]) -> Variable:
    return variable if list(order) == sorted(order) else call("permute", variable, list(order))


def reshaped(weight: Variable, shape: Sequence[int]) -> Variable:
    """For a constant, whose shape is fixed."""
    return weight if weight.shape == tuple(shape) else call("reshape", weight, list(shape))
