"""Which operators and formats run on integers. Any other quantized weight is unpacked for a float operator."""

from fxq.ir.graph import Graph
from fxq.ir.layers import layers_of
from fxq.ir.operators import CONVOLUTIONS, PASSING
from fxq.ir.plan import Choice
from fxq.ir.views import Operation, Variable, passes_scale
from fxq.numerics.formats import Format
from fxq.planning.kernels import Kernel, Match, Operands, Situation
from fxq.planning.matching import Quantizers, Tensors, choose_kernels
from fxq.rewrite.pattern import Pattern

# The others have no kernel for bytes, or a slow one.
PASSING_CODES = {type for type in PASSING if not type.startswith(("max_pool", "upsample"))} | {"max_pool2d"}


def fits_bytes(format: Format) -> bool:
    return format.element.integer_bits <= 8 and format.rounding == "half_even"


class Int8Kernel(Kernel):
    def _takes(self, format: Format) -> bool:
        return fits_bytes(format)

    def _refusal(self, match: Match, situation: Situation) -> str | None:
        if self.output == "quantized":
            last = situation.last_fused(match) if isinstance(situation, Tensors) else None
            output = last and situation.written(last)  # type: ignore[attr-defined]
            if not situation.wants_integers(match) or (output and not fits_bytes(output.format)):
                return "no later kernel reads its bytes"
            if any(reader.type == "clamp" for reader in match.root.children):
                return "the clamp after it reads floats"
        for operands in map(situation.operands, match.layers):
            if operands is None or operands.activations is None:
                return "its input is float"
            weights, activations, dynamic = operands
            if not weights.symmetric or weights.block or weights.element.integer_bits > 8:
                return f"it does not take {weights}"
            if not (activations == Format(8) if dynamic else fits_bytes(activations)):  # type: ignore[arg-type]
                return f"it does not take {activations}"
        return None


class _PackedKernel(Kernel):
    """Takes a weight of any format, and floats."""

    def _declines(self, operands: Operands) -> None:
        return None


def _check_layer(op: Operation) -> str | None:
    [layer] = layers_of(op)
    if layer.bias and not (layer.bias.is_constant and layer.bias.shape == (layer.channels,)):
        return "its bias is not a constant vector"
    if layer.kind == "conv" and (isinstance(op["padding"], str) or len(op.inputs) > 2 + bool(layer.bias)):
        return "its padding is computed"
    return None


def _check_addition(op: Operation) -> str | None:
    is_plain = len(op.inputs) == 2 and op["alpha"] == 1 and all(map(_may_be_codes, op.inputs))
    return None if is_plain else "it takes the codes of two activations, and no factor"


def _may_be_codes(variable: Variable) -> bool:
    if (op := variable.producer) and passes_scale(op):
        return op.type in PASSING_CODES and _may_be_codes(op.inputs[0])
    return variable.is_tensor and variable.dtype.is_floating_point and not variable.is_constant


_CONV, _LINEAR, _TABLE = (Pattern(types, name="op", where=layers_of) for types in (CONVOLUTIONS, "linear", "embedding"))
ADDITION = Int8Kernel("int8 addition", Pattern("add", name="op"), check=_check_addition, fuses=["relu"])
KERNELS = [
    Int8Kernel("int8 convolution", _CONV, check=_check_layer, fuses=["relu"], saturates=True),
    Int8Kernel("int8 convolution to floats", _CONV, check=_check_layer, output="float", saturates=True),
    Int8Kernel("int8 product", _LINEAR, check=_check_layer, output="float", saturates=True),
    ADDITION,
    _PackedKernel("packed convolution", _CONV, check=_check_layer, output="float"),
    _PackedKernel("packed product", _LINEAR, check=_check_layer, output="float"),
    _PackedKernel("packed lookup", _TABLE, output="float"),
]


def match_kernels(graph: Graph) -> dict[str, Choice]:
    """From the formats alone, whatever target chose them. A saved model must get the same modules again."""
    return choose_kernels(graph, KERNELS, Quantizers(), pinned={}, kept={})
