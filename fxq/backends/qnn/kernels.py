"""What the NPU computes on integers. Each kernel has run on the simulator, at 8 bits and at 16."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxq.ir.layers import Layer, layers_of, unquantized
from fxq.ir.queries import computes_floats
from fxq.ir.views import Operation, Variable, passes_scale
from fxq.numerics.formats import Format
from fxq.onnx.chip import Chip
from fxq.onnx.kernels import LayerKernel, StoringKernel, Writer, check_operator, described_kernels, layer_pattern
from fxq.planning.kernels import NO_KERNEL, Kernel, Match, Operands, PlainKernel, Situation
from fxq.planning.masks import only_softmax_reads
from fxq.planning.size_only import size_only_operations
from fxq.rewrite.pattern import Pattern

COPYING = ("expand", "expand_as", "gather", "index_select", "repeat")
FIXED_RANGES = {"sigmoid": (0.0, 1.0), "tanh": (-1.0, 1.0), "hardsigmoid": (0.0, 1.0)}
_OPERATORS = (
    "abs", "adaptive_avg_pool1d", "amax", "avg_pool1d", "elu", "hardsigmoid", "layer_norm", "log_softmax",
    "matmul", "maximum", "mean", "minimum", "neg", "relu", "softmax", "sum", "to", "upsample_bilinear2d", "where",
    *COPYING,
)  # fmt: skip
# These are more accurate in float16, and run on integers only where there is none.
_LAST_RESORTS = ("cos", "div", "exp", "sin", "sqrt")
_DECISIONS = ("argmax", "argmin", "eq", "ge", "gt", "le", "lt", "ne")
_ON_INDICES = frozenset({
    "__and__", "__or__", "add", "bitwise_and", "bitwise_not", "bitwise_or", "cat", "clamp", "cumsum", "eq", "expand",
    "expand_as", "gather", "ge", "gt", "index_select", "le", "logical_and", "logical_not", "logical_or", "lt",
    "mul", "ne", "sub", "sum", "to", "where",
})  # fmt: skip
_MOST_AXES = 5
_LARGEST_CONSTANT = 1e4


class _Layer(LayerKernel):
    _has_one_width = True


class _Operator(Kernel):
    _has_one_width = True

    def _refusal(self, match: Match, situation: Situation) -> str | None:
        is_cast = match.root.type == "to" and match.root.output.dtype == torch.float32 and not match.edges
        return None if is_cast else super()._refusal(match, situation)

    def _must_quantize(self, variable: Variable) -> bool:
        return variable.is_tensor and variable.dtype.is_floating_point

    def _operand_format(self, op: Operation, port: int, format: Format) -> Format:
        if op.type == "matmul" and port == 1:  # the runtime would narrow it by itself
            return dataclasses.replace(format, bits=min(format.bits, 8))
        if op.type == "layer_norm" and port > 0:
            return dataclasses.replace(format, bits=self._most_bits)
        return format


@dataclass(frozen=True, eq=False)
class _Lookup(StoringKernel):
    """Gather takes one scale for a table, and keeps it. So each row's own scale is gathered too, and multiplied in."""

    _has_one_width = True

    def _declines(self, operands: Operands) -> str | None:
        weights = operands.weights
        is_plain = weights.symmetric and weights.element.integer_bits <= 8 and not weights.block
        return None if is_plain else f"it does not take {weights}"

    def write_rows(self, writer: Writer, table: Layer, indices: Any) -> Any:
        quantizer, name = table.weight_quantizer, table.weight.name
        assert quantizer is not None

        def grid(scale: Tensor | float, zero_point: int, type: str) -> tuple[Any, Any]:
            stored = writer._store("scale", torch.as_tensor(scale), name=name)
            return stored, writer._store("zero_point", torch.tensor(zero_point), type, name)

        def rounded(values: Any, parameters: tuple[Any, Any]) -> Any:
            return dequantized(writer.node("QuantizeLinear", values, *parameters), parameters)

        def dequantized(codes: Any, parameters: tuple[Any, Any]) -> Any:
            writer._annotate(codes, *parameters)
            return writer.node("DequantizeLinear", codes, *parameters)

        def gathered(codes: Tensor, scale: Tensor | float, zero_point: int, type: str) -> Any:
            parameters = grid(scale, zero_point, type)
            stored = dequantized(writer._store("codes", codes + zero_point, type, name), parameters)
            return rounded(writer.node("Gather", stored, indices), parameters)

        rows = rounded(gathered(quantizer.codes(table.weight.value), 1.0, 128, "UINT8"), grid(2**-8, 2**15, "UINT16"))
        scales = quantizer.scale.expand(table.weight.shape[0], 1)
        step = scales.amax() / (2**16 - 1)
        return writer.node("Mul", rows, gathered((scales / step).round(), step, 0, "UINT16"))


def with_float(target: Chip) -> list[Kernel]:
    lookup = _Lookup("lookup", layer_pattern("embedding"), output="float")
    return [*_integer_kernels(target, _OPERATORS), lookup, described_kernels(target)[-1]]


def without_float(target: Chip) -> list[Kernel]:
    indices = PlainKernel("indices", Kernel.FLOAT.pattern, output="float", check=_check_indices)
    return [*_integer_kernels(target, (*_OPERATORS, *_LAST_RESORTS, *_DECISIONS)), indices]


def _integer_kernels(target: Chip, further: Sequence[str]) -> list[Kernel]:
    """Those of the target's fields, here worth quantizers wherever they match, and those for `further` operators."""
    layers = [
        _Layer(kernel.name, kernel.pattern, output=kernel.output, quantizes_inputs=True)
        for kernel in described_kernels(target)
        if type(kernel) is LayerKernel
    ]
    operators = [
        _Operator(
            f"integer {name}",
            Pattern(name, name="op", where=lambda op: not layers_of(op)),
            check=_check,
            output="float" if name in _DECISIONS else "quantized",
            output_range=(target.fixed_ranges if name in target.integer_operators else FIXED_RANGES).get(name),
            shares_scale=name in (*COPYING, *target.shared_scale_operators),
            quantizes_inputs=True,
        )
        for name in dict.fromkeys((*target.integer_operators, *further))
    ]
    return [*layers, _Lookup("integer lookup", layer_pattern("embedding"), quantizes_inputs=True), *operators]


def _check_indices(op: Operation) -> str | None:
    """For an operation that reads and writes only integers and booleans."""
    if op.type == "index":
        known = size_only_operations(op.graph)  # type: ignore[arg-type]
        is_taken = all(index.is_constant or index.producer in known for index in op.inputs[1:])
    else:
        is_taken = op.type in _ON_INDICES or passes_scale(op)
    return None if is_taken and not computes_floats(op) else NO_KERNEL


def _check(op: Operation) -> str | None:
    floats = [value for value in op.inputs if value.is_tensor and value.dtype.is_floating_point]
    if any(len(value.shape) > _MOST_AXES for value in (*floats, op.output)):
        return f"it takes at most {_MOST_AXES} axes"
    if any(value.dtype != torch.float32 for value in floats) or (op.type == "to" and floats):
        return "it casts only integers to float"
    if op.type not in _DECISIONS and op.output.dtype != torch.float32:
        return "it writes only real numbers"
    if any(_is_extreme(value) for value in floats):
        return "a constant is too large for a grid"
    if op.type == "layer_norm" and (
        len(floats) != 3 or not all(unquantized(value).is_constant for value in floats[1:])
    ):
        return "it takes a constant weight and bias"
    if op.type == "layer_norm" and len(op["normalized_shape"]) > 1:
        return "it normalizes only the last axis"
    if op.type in ("div", "where") and (len(floats) != 2 or op.attrs.get("rounding_mode")):
        return "it takes two tensors of real numbers"
    if op.type == "adaptive_avg_pool1d" and op["output_size"] != [1]:
        return "it pools only to one position"
    return check_operator(op)


def _is_extreme(operand: Variable) -> bool:
    """A stand-in for infinity, unless it is a mask's, which is cut short."""
    if not (constant := unquantized(operand)).is_constant or not constant.value.numel():
        return False
    low, high = (float(end) for end in constant.value.detach().aminmax())
    return not (high < _LARGEST_CONSTANT and (low > -_LARGEST_CONSTANT or only_softmax_reads(constant)))
