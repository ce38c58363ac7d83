"""What XNNPACK computes on integers, as far as ExecuTorch's partitioner hands it over."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fxq.ir.layers import Layer, layers_of
from fxq.ir.operators import CLAMPS
from fxq.ir.views import Operation
from fxq.numerics.formats import Format
from fxq.planning.kernels import Kernel
from fxq.planning.schemes import ACTIVATIONS, WEIGHTS, Scheme
from fxq.rewrite.pattern import Pattern

_CONVOLUTIONS, _DECONVOLUTIONS = ("conv1d", "conv2d"), ("conv_transpose1d", "conv_transpose2d")
_BLOCK = 32
BLOCKS = Format(4, symmetric=True, granularity=_BLOCK, scale="bfloat16")
TOKENS, _PIXELS, _SAMPLES = Format(granularity="token"), Format(granularity="pixel"), Format(granularity="sample")
STATIC = Scheme(WEIGHTS, ACTIVATIONS)


def dynamic_format(layer: Layer) -> Format:
    """How XNNPACK rounds a float input. A convolution of single pixels is a linear layer to it."""
    if layer.kind == "conv" and layer.groups == 1 and set(layer.windows) == {(1, 1, 0, 1)}:
        return _PIXELS
    return TOKENS if layer.kind == "linear" else _SAMPLES


def is_global_pool(op: Operation) -> bool:
    if len(op.inputs[0].shape) != 4:
        return False
    if op.type == "mean":
        return sorted(axis % 4 for axis in op.attrs.get("dim") or ()) == [2, 3] and op["dtype"] is None
    return op.type == "adaptive_avg_pool2d" and op["output_size"] == [1, 1]


def _check_layer(op: Operation) -> str | None:
    [layer] = layers_of(op)
    if layer.bias and not (layer.bias.is_parameter and layer.bias.shape == (layer.channels,)):
        return "its bias is not a constant vector"
    if layer.kind != "linear" and len(layer.input.shape) != len(layer.weight.shape):
        return "its input has no batch axis"
    return None


def _check_deconvolution(op: Operation) -> str | None:
    return "with groups, it takes only one scale for the weight" if op["groups"] > 1 else _check_layer(op)


def _check_dynamic(op: Operation) -> str | None:
    if op.type in _DECONVOLUTIONS:
        return _check_deconvolution(op)
    return "it takes no depthwise convolution" if op["weight"].shape[1] == 1 else _check_layer(op)


def _check_blocks(op: Operation) -> str | None:
    return f"its rows are no multiple of {_BLOCK}" if op["weight"].shape[1] % _BLOCK else _check_layer(op)


def _check_arithmetic(op: Operation) -> str | None:
    is_plain = len(op.inputs) == 2 and op.attrs.get("alpha", 1) == 1
    return _check_operands(op) if is_plain else "it takes two tensors, and no factor"


def _check_operands(op: Operation) -> str | None:
    dtype = op.output.dtype
    is_computed = all(value.is_tensor and value.dtype == dtype and not value.is_constant for value in op.inputs)
    return None if is_computed and len(op.inputs) > 1 else "it takes only activations, and at least two"


def _check_pool(op: Operation) -> str | None:
    return None if is_global_pool(op) and len(op.output.shape) == 4 else "it pools only an image to one pixel"


def _check_float(op: Operation) -> str | None:
    return "it has no kernel for that" if op.type in ("conv3d", "conv_transpose3d") else None


def _layer(name: str, types: Any, scheme: Scheme, check: Callable[..., str | None] = _check_layer) -> Kernel:
    """One with calibrated scales must write integers, and any other must write floats."""
    pattern = Pattern(types, name="op", where=layers_of)
    if not scheme.dynamic:
        return Kernel(name, pattern, schemes=[scheme], check=check, fuses=CLAMPS, bias_bits=32)
    return Kernel(name, pattern, schemes=[scheme], check=check, output="float")


def _operator(name: str, types: Any, check: Callable[..., str | None], **attributes: Any) -> Kernel:
    return Kernel(name, Pattern(types, name="op"), schemes=[STATIC], check=check, **attributes)


KERNELS = (
    _layer("qd8 convolution", _CONVOLUTIONS + _DECONVOLUTIONS, Scheme(WEIGHTS, _SAMPLES, dynamic=True), _check_dynamic),
    _layer("qd8 pointwise convolution", _CONVOLUTIONS, Scheme(WEIGHTS, _PIXELS, dynamic=True), _check_dynamic),
    _layer("qd8 linear", "linear", Scheme(WEIGHTS, TOKENS, dynamic=True)),
    _layer("qd8 linear in blocks", "linear", Scheme(BLOCKS, TOKENS, dynamic=True), _check_blocks),
    _layer("qs8 convolution", _CONVOLUTIONS, STATIC),
    _layer("qs8 deconvolution", _DECONVOLUTIONS, STATIC, _check_deconvolution),
    _layer("qs8 grouped deconvolution", _DECONVOLUTIONS, Scheme(Format(symmetric=True), ACTIVATIONS)),
    _layer("qs8 linear", "linear", STATIC),
    Kernel("embedding_byte", Pattern("embedding", where=layers_of), schemes=[Scheme(WEIGHTS)], output="float"),
    *(_operator(f"qs8 {type}", type, _check_arithmetic, fuses=CLAMPS) for type in ("add", "sub", "mul")),
    _operator("qs8 cat", "cat", _check_operands, shares_scale=True),
    _operator("qs8 mean", ("adaptive_avg_pool2d", "mean"), _check_pool),
    replace(Kernel.FLOAT, check=_check_float),
)
