"""The kernels that the fields of a `Target` stand for."""

from dataclasses import dataclass
from typing import Any

from fxq.ir import operators
from fxq.ir.layers import layers_of
from fxq.ir.views import Operation, Variable
from fxq.numerics.elements import FLOAT8
from fxq.numerics.formats import Format
from fxq.planning.kernels import Kernel
from fxq.rewrite.pattern import Pattern

_TYPES = {
    "conv": operators.CONVOLUTIONS,
    "conv_transpose": operators.TRANSPOSED_CONVOLUTIONS,
    "recurrent": operators.RECURRENT,
    "custom": None,
}


@dataclass(frozen=True, eq=False)
class LayerKernel(Kernel):
    takes_float8: bool = False

    def _takes(self, format: Format) -> bool:
        return super()._takes(format) or (self.takes_float8 and format.element in FLOAT8)


class _Residual(LayerKernel):
    """A convolution that absorbs an addition, if the other input is quantized."""

    _is_noticed_upstream = False


class _OperatorKernel(Kernel):
    def _must_quantize(self, variable: Variable) -> bool:
        return True  # so a constant operand, which nothing quantizes, keeps it float


def layer_pattern(kind: str, name: str = "") -> Pattern:
    return Pattern(_TYPES.get(kind, kind), name=name, where=lambda op: any(own.kind == kind for own in layers_of(op)))


def kernels_of_fields(target: Any) -> list[Kernel]:
    """`target` is a `Target`."""
    names, kernels = target._runtime.kernel_names, list[Kernel]()
    shared = {"bits": target.kernel_bits, "takes_float8": target._runtime.has_float8 and target.bias_bits is None}
    if target.quantizes_skips and "conv" in target.integer_layers and "conv" not in target.requantizing_layers:
        residual = Pattern("add", layer_pattern("conv", "conv"), "skip", either_order=True)
        kernels.append(_Residual("integer conv with residual", residual, check=_check_skip, output="float", **shared))
    for kind in dict.fromkeys(target.integer_layers):
        name = names.get(kind, f"integer {kind} layer")
        output: Any = "quantized" if kind in target.requantizing_layers else "float"
        kernels.append(LayerKernel(name, layer_pattern(kind), output=output, **shared))
    for type in dict.fromkeys(target.integer_operators):
        kernels.append(
            _OperatorKernel(
                names.get(type, f"integer {type}"),
                Pattern(type, name="op", where=lambda op: not (layers_of(op) or op._is_helper)),
                bits=target.kernel_bits,
                check=check_operator,
                output_range=target.fixed_ranges.get(type),
                shares_scale=type in target.shared_scale_operators,
            )
        )
    return kernels


def _check_skip(conv: Operation, skip: Variable) -> str | None:
    is_alike = (skip.shape, skip.dtype) == (conv.output.shape, conv.output.dtype) and not skip.is_constant
    return None if is_alike else "the other input is constant, or of another shape"


def check_operator(op: Operation) -> str | None:
    if op.type in ("add", "sub", "mul") and (len(op.inputs) != 2 or op.attrs.get("alpha", 1) != 1):
        return "it takes two tensors, and no factor"
    if op.type == "avg_pool2d" and (op["ceil_mode"] or op["divisor_override"] is not None):
        return "it miscounts the border with ceil_mode or divisor_override"
    if op.type == "adaptive_avg_pool2d" and op["output_size"] != [1, 1]:
        return "it pools only to one pixel"
    return None
