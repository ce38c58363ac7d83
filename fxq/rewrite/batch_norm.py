"""BatchNorm with fixed statistics is a scale and a shift, which a layer before it can absorb."""

from fxq.ir.views import Operation, Variable
from fxq.rewrite.folding import LAYER, as_layer, note_fusion, scaled_weight, why_not_foldable
from fxq.rewrite.pattern import Pattern, Rule, call


def _why_not_affine(norm: Operation) -> str | None:
    if norm["training"]:
        return "it normalizes by the statistics of each batch"
    return None if all(variable.is_constant for variable in norm.inputs[1:]) else "its values are not constant"


def gain_and_shift(norm: Operation, bias: Variable | None = None) -> tuple[Variable, Variable]:
    gain = call("rsqrt", call("add", norm["running_var"], norm["eps"]))
    gain = call("mul", gain, norm["weight"]) if norm["weight"] else gain
    shift = call("mul", call("sub", bias, norm["running_mean"]) if bias else call("neg", norm["running_mean"]), gain)
    shift = call("add", norm["bias"], shift) if norm["bias"] else shift
    if gain.dtype == norm.output.dtype:
        return gain, shift
    return call("to", gain, dtype=norm.output.dtype), call("to", shift, dtype=norm.output.dtype)


def _check_fusion(norm: Operation, producer: Operation) -> str | None:
    layer = as_layer(producer)
    if len(producer.output.shape) + layer.channel_axis != 1:
        return f"it scales axis 1, which does not hold the channels of {layer.name}"
    return _why_not_affine(norm) or why_not_foldable(layer)


def _fuse(norm: Operation, producer: Operation) -> Variable:
    layer = as_layer(producer)
    gain, shift = gain_and_shift(norm, layer.bias)
    producer._set_arguments({"weight": scaled_weight(layer, gain), "bias": shift})
    note_fusion(producer, norm)
    return producer.output


def _scale_and_shift(norm: Operation) -> Variable:
    along_channels = [-1] + [1] * (len(norm.output.shape) - 2)
    gain, shift = (call("reshape", vector, along_channels) for vector in gain_and_shift(norm))
    return call("add", call("mul", norm["input"], gain), shift)


def _depthwise_convolution(norm: Operation) -> Variable:
    if not 1 <= (spatial := len(norm.output.shape) - 2) <= 3:
        return _scale_and_shift(norm)
    gain, shift = gain_and_shift(norm)
    weight = call("reshape", gain, [-1, 1] + [1] * spatial)
    return call(f"conv{spatial}d", norm["input"], weight, shift, groups=gain.shape[0])


FUSION = Rule("batch_norm_fusion", Pattern("batch_norm", LAYER, name="norm"), _fuse, _check_fusion)
_NORM = Pattern("batch_norm", name="norm")
AS_SCALE_AND_SHIFT = Rule("batch_norm_lowering", _NORM, _scale_and_shift, _why_not_affine)
AS_CONVOLUTION = Rule("batch_norm_lowering", _NORM, _depthwise_convolution, _why_not_affine)
