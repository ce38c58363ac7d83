"""What the runtime will make of each part of a quantized graph."""

from typing import Literal

from fxq.ir.layers import Layer
from fxq.ir.operators import CLAMPS, CONVOLUTIONS
from fxq.ir.views import Operation, Variable, clamp_bounds, passes_scale
from fxq.numerics.quantizers import ActivationQuantizer, DynamicQuantizer
from fxq.targets.target import Target

Kernel = Literal["integer", "packed", "float"]


def kernel_of(layer: Layer, target: Target) -> Kernel:
    """Whether a layer multiplies integers, packed weights with a float input, or floats."""
    weights, source = layer.weight_quantizer, layer.input.quantizer
    if weights is None or not isinstance(source, ActivationQuantizer | DynamicQuantizer):
        return "float"
    if packed_block(layer):
        return "packed"
    may_unfold = target._may_unfold(layer) and isinstance(source, ActivationQuantizer)
    if _lacks_output_grid(layer, target) and not may_unfold:
        return "float"
    return "integer" if target._has_kernel(layer.kind, weights.format, source.format) else "float"


def packed_block(layer: Layer) -> int | None:
    """The size of the blocks in which a layer's kernel rounds its float input, if it does."""
    source = layer.input.quantizer
    return source.format.block if isinstance(source, DynamicQuantizer) else None


def is_unfolded(layer: Layer, target: Target) -> bool:
    """Whether a convolution goes out as a matrix product of its patches."""
    return _lacks_output_grid(layer, target) and kernel_of(layer, target) == "integer"


def needs_unsigned_weight(layer: Layer, target: Target) -> bool:
    """Whether int8 would saturate. Kernels for two unsigned operands are slower, but never do."""
    weights = layer.weight_quantizer
    if weights is None or weights.paired or kernel_of(layer, target) != "integer":
        return False
    return target._may_saturate(layer, weights.format, layer.input.quantizer.format)  # type: ignore[union-attr,arg-type]


def is_inside_kernel(site: Operation) -> bool:
    """Whether a quantizer only simulates what the kernel for packed weights does by itself."""
    return isinstance(site.quantizer, DynamicQuantizer) and site.quantizer.format.block is not None


def is_absorbed(op: Operation) -> bool:
    """Whether `op` is a clamp that changes no code of the quantizer after it."""
    site = op.output.sole_consumer if op.type in CLAMPS else None
    if not (site and isinstance(quantizer := site.quantizer, ActivationQuantizer)):
        return False
    if (bounds := clamp_bounds(op)) is None:
        return False
    low, high = bounds
    scale, zero_point, format = float(quantizer.scale), float(quantizer.zero_point), quantizer.format
    covers_range = low / scale + zero_point < format.lowest + 0.5 and high / scale + zero_point > format.highest - 0.5
    return covers_range and op.output.shape == op.inputs[0].shape


def is_conv_padding(op: Operation) -> bool:
    """Whether `op` pads with zeros that the convolution after it can add itself."""
    reader = op.output.sole_consumer if op.type == "pad" and op["mode"] == "constant" else None
    return reader is not None and reader.type in CONVOLUTIONS


def grid_after_max_pool(op: Operation) -> Variable | None:
    """If `op` is a max pool of floats, its quantized result. Rounding keeps order, so it may as well come first."""
    if not op.type.startswith("max_pool") or not passes_scale(op) or op.inputs[0].quantizer:
        return None
    site = op.output.sole_consumer if op.inputs[0].sole_consumer else None
    return site.output if site and isinstance(site.quantizer, ActivationQuantizer) else None


def is_global_pool(op: Operation) -> bool:
    return op.type == "adaptive_avg_pool2d" and op["output_size"] == [1, 1] and len(op.output.shape) == 4


def fuses_wrongly(op: Operation) -> bool:
    """Whether ONNX Runtime would give `op` an integer kernel that computes something else."""
    return op.type == "softmax" or (op.type.startswith("avg_pool") and op["ceil_mode"])


def _lacks_output_grid(layer: Layer, target: Target) -> bool:
    """Whether a kernel that writes only integers has no quantizer after it."""
    reader = layer.op.output.sole_consumer
    if reader and reader.type in target.fused_activations:
        reader = reader.output.sole_consumer
    is_requantized = reader is not None and isinstance(reader.quantizer, ActivationQuantizer)
    return layer.kind in target.requantizing_layers and not is_requantized
