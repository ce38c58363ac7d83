"""Finding the operation upstream of a tensor whose constants can scale or shift its channels."""

import math

from fxq.ir.layers import layer_of
from fxq.ir.views import Operation, Variable
from fxq.passes.channels import is_private


def scaling_writers(variable: Variable) -> list[Operation]:
    """The one that can take up a positive factor on each of the last axis' channels, or none."""
    return writers_for_all_readers(variable) if variable.sole_consumer else []


def writers_for_all_readers(variable: Variable) -> list[Operation]:
    """Likewise, where the caller has made sure that every reader will undo the factors."""
    if (op := variable.producer) is None:
        return []
    if op.type in ("layer_norm", "rms_norm"):
        vectors = [op["weight"], *op.inputs[2:]]
        return [op] if all(_is_private_vector(vector, variable) for vector in vectors) else []
    if layer := layer_of(op):
        return [op] if layer.kind == "linear" and is_private(layer) else []
    if op.type in ("relu", "leaky_relu") or _keeps_channels(op):
        return scaling_writers(op.inputs[0])
    if op.type == "mul" and len(set(op.inputs)) == 2:  # the weight of an RMSNorm, or one branch of a gated unit
        for factor in op.inputs:
            if _is_private_vector(factor, variable):
                return [op]
            if factor.shape == variable.shape and (writers := scaling_writers(factor)):
                return writers
    return scaling_writers(values) if (values := _attention_values(variable)) else []


def shifting_writers(variable: Variable) -> list[Operation]:
    """Likewise, for an offset. That takes a bias, and passes no other arithmetic."""
    writers, op = scaling_writers(variable), variable.producer
    while op and _keeps_channels(op):
        op = op.inputs[0].producer
    return writers if op in writers and op.type in ("layer_norm", "linear") and op["bias"] else []


def _keeps_channels(op: Operation) -> bool:
    return op.type == "reshape" and op.inputs[0].shape[-1:] == op.output.shape[-1:]


def _attention_values(merged: Variable) -> Variable | None:
    """The values of the attention whose heads are joined in `merged`. Attention mixes positions, never channels."""
    path = [merged]
    for type in ("reshape", "transpose", "scaled_dot_product_attention", "transpose", "reshape"):
        op = path[-1].producer
        while op and op.type == "reshape" and op.output.sole_consumer and op.inputs[0].shape == op.output.shape:
            op = op.inputs[0].producer
        if not (op and op.type == type and op.output.sole_consumer):
            return None
        if type == "transpose" and (len(op.output.shape), {op["dim0"] % 4, op["dim1"] % 4}) != (4, {1, 2}):
            return None
        path.append(op["value"] if type == "scaled_dot_product_attention" else op.inputs[0])
        if op.inputs.count(path[-1]) > 1:
            return None
    _, joined, _, _, split, values = path
    same_heads = (
        joined.shape[2:] == split.shape[2:] and math.prod(split.shape[2:]) == merged.shape[-1] == values.shape[-1]
    )
    return values if same_heads else None


def _is_private_vector(parameter: Variable | None, scaled: Variable) -> bool:
    return (
        parameter is not None
        and parameter.is_parameter
        and parameter.shape == scaled.shape[-1:]
        and bool(parameter.sole_consumer)
    )
