"""What the rules that fold into a layer have in common.

They add operations on the layer's constants rather than compute new ones. Constant folding bakes those, and thereby
splits a shared weight just where it has to.
"""

from fxq.ir.layers import Layer, layer_of
from fxq.ir.operators import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS
from fxq.ir.views import Operation, Variable
from fxq.rewrite.pattern import Pattern, call

LAYER = Pattern((*CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS, "linear"), name="producer", where=layer_of)


def as_layer(producer: Operation) -> Layer:
    layer = layer_of(producer)
    assert layer is not None
    return layer


def why_not_foldable(layer: Layer) -> str | None:
    if not layer.op.output.sole_consumer:
        return f"the output of {layer.name} is also read elsewhere"
    if layer.bias and not (layer.bias.is_constant and layer.bias.shape == (layer.channels,)):
        return f"the bias of {layer.name} is not one constant for each channel"
    return None


def note_fusion(producer: Operation, absorbed: Operation) -> None:
    """For reports."""
    text = f"{absorbed.type} of {absorbed.module or 'the model'}"
    producer._origin["fused"] = (*producer._origin.get("fused", ()), text)


def scaled_weight(layer: Layer, gains: Variable, weight: Variable | None = None) -> Variable:
    """The layer's weight, or one of its shape, with each output channel times its gain."""
    weight, shape = weight or layer.weight, layer.weight.shape
    if layer.kind != "conv_transpose":
        return call("mul", weight, call("reshape", gains, [-1] + [1] * (len(shape) - 1)))
    # Here the weight is (inputs, outputs of one group, ...), and the groups follow each other along the inputs.
    by_group = call("reshape", weight, [layer.groups, -1, *shape[1:]])
    gains = call("reshape", gains, [layer.groups, 1, -1] + [1] * (len(shape) - 2))
    return call("reshape", call("mul", by_group, gains), list(shape))
