"""Operations on constants become parameters."""

import math

from torch import Tensor, nn

from fxq.ir.views import Operation, Variable
from fxq.rewrite.pattern import Pattern, Rule

_HARMLESS_ELEMENTS = 1 << 20


def _size(variable: Variable) -> float:
    return math.inf if None in variable.shape else math.prod(variable.shape)


def _is_foldable(op: Operation) -> bool:
    return all(variable.is_constant and variable.is_tensor for variable in op.outputs)


def _would_grow(op: Operation) -> str | None:
    if sum(map(_size, op.outputs)) > max(_HARMLESS_ELEMENTS, sum(map(_size, op.inputs))):
        return "its result is much larger than its inputs, and would swell the file"
    return None


def _fold(op: Operation) -> list[Variable]:
    # A weight that is transformed alike for each of its uses stays one tensor.
    for duplicate in op.inputs[0].consumers if op.inputs else ():
        if duplicate != op and duplicate._does_the_same_as(op):
            for old, new in zip(duplicate.outputs, op.outputs, strict=True):
                op.graph.replace(old, new)
            op.graph._erase_unused([duplicate])
    source = max((variable for variable in op.inputs if variable.is_parameter), key=_size, default=None)
    values = [_kept(variable) for variable in op.outputs]
    if (
        source
        and source.sole_consumer
        and len(values) == 1
        and (values[0].shape, values[0].dtype) == (source.shape, source.dtype)
    ):
        op.graph._assign({source: values[0]})  # the weight keeps the name that the user knows
        return [source]
    trained = [
        operand.value for operand in op.inputs if operand.is_parameter and isinstance(operand.value, nn.Parameter)
    ]
    trains = any(tensor.requires_grad for tensor in trained)
    stored = (nn.Parameter(value, trains and value.is_floating_point()) if trained else value for value in values)
    return [op.graph._store(source.name if source else op.name, tensor) for tensor in stored]


def _kept(result: Variable) -> Tensor:
    """The transpose of a weight that the graph shares with the user's model stays a view of it."""
    value = result.value.detach()
    if result.producer.type == "t" and result.graph._shares(value):  # type: ignore[union-attr]
        return value
    return result.graph._owned(value.contiguous())


FOLD = Rule("constants", Pattern(None, name="op", where=_is_foldable), _fold, _would_grow)
