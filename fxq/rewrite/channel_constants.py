"""A layer absorbs a constant that is added to, or multiplies, each channel of its output.

Besides bias additions, that covers frozen BatchNorms written out by hand and the layer scales of ConvNeXt and DINO.
"""

from fxq.ir.views import Operation, Variable
from fxq.rewrite.folding import LAYER, as_layer, note_fusion, scaled_weight, why_not_foldable
from fxq.rewrite.pattern import Pattern, Rule, call


def _has_one_activation(op: Operation) -> bool:
    return sum(not variable.is_constant for variable in op.inputs) == 1


def _constant(op: Operation, producer: Operation) -> Variable | float:
    return op["other"] if op["self"] == producer.output else op["self"]


def _check(op: Operation, producer: Operation) -> str | None:
    layer, constant = as_layer(producer), _constant(op, producer)
    shape = constant.shape if isinstance(constant, Variable) else ()
    along_channels = layer.channel_axis, layer.channels
    if op["other"] == producer.output and op.attrs.get("alpha", 1) != 1:
        return "it scales the layer's output"
    if op.output.dtype != producer.output.dtype or len(shape) > len(producer.output.shape):
        return "it changes the type or the rank"
    if any(size != 1 and (axis, size) != along_channels for axis, size in enumerate(shape, -len(shape))):
        return "the constant varies along another axis than the channels"
    if not op.graph._owned(constant.value if isinstance(constant, Variable) else constant).isfinite().all():
        return "the constant is not finite"
    return why_not_foldable(layer)


def _check_scale(op: Operation, producer: Operation) -> str | None:
    weight = as_layer(producer).weight
    return _check(op, producer) or (None if weight.sole_consumer else f"it would split the shared {weight.name}")


def _flat(op: Operation, producer: Operation) -> Variable:
    constant, dtype = _constant(op, producer), producer.output.dtype
    if isinstance(constant, Variable) and constant.is_tensor:
        vector = call("to", call("reshape", constant, [-1]), dtype=dtype)
        return call("expand", vector, [as_layer(producer).channels])
    return op.graph.add_operation(
        "full", [[as_layer(producer).channels], constant], dtype=dtype, device=op.graph.device
    ).output


def _fuse_addend(op: Operation, producer: Operation) -> Variable:
    addend = call("mul", _flat(op, producer), op["alpha"] if op.type == "add" else -op["alpha"])
    producer.set_input("bias", call("add", bias, addend) if (bias := as_layer(producer).bias) else addend)
    note_fusion(producer, op)
    return producer.output


def _fuse_scale(op: Operation, producer: Operation) -> Variable:
    layer, gains = as_layer(producer), _flat(op, producer)
    producer._set_arguments(
        {"weight": scaled_weight(layer, gains), "bias": layer.bias and call("mul", layer.bias, gains)}
    )
    note_fusion(producer, op)
    return producer.output


def _after_layer(type: str) -> Pattern:
    return Pattern(type, LAYER, name="op", where=_has_one_activation, either_order=type != "sub")


RULES = (
    Rule("bias_add", _after_layer("add"), _fuse_addend, _check),
    Rule("bias_add", _after_layer("sub"), _fuse_addend, _check),
    Rule("channel_scale", _after_layer("mul"), _fuse_scale, _check_scale),
)
