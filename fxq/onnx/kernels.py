"""The kernels that the fields of a `Target` stand for, and how a kernel is written in ONNX."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

from torch import Tensor

from fxq.ir import operators
from fxq.ir.layers import Layer, layers_of
from fxq.ir.views import Operation, Variable
from fxq.numerics.formats import Format
from fxq.onnx.chip import Chip
from fxq.planning.kernels import Kernel
from fxq.rewrite.pattern import Pattern

_TYPES = {
    "conv": operators.CONVOLUTIONS,
    "conv_transpose": operators.TRANSPOSED_CONVOLUTIONS,
    "recurrent": operators.RECURRENT,
    "custom": None,
}


class Writer(Protocol):
    """What a kernel's `write` builds its ONNX nodes with."""

    def node(self, type: str, /, *inputs: Any, domain: str = "", **attributes: Any) -> Any:
        """Add a node, and return its output."""

    def constant(self, value: Any) -> Any:
        """A number, a tensor, or a constant `Variable`. A quantized weight comes through DequantizeLinear."""

    def _store(self, role: str, tensor: Tensor, dtype: Any = ..., name: str = "") -> Any: ...
    def _annotate(self, codes: Any, scale: Any, zero_point: Any = None) -> None: ...


class StoringKernel(Kernel):
    """One whose weight a file holds in another form than DequantizeLinear reads. Each method may return None."""

    unfolds: ClassVar[bool] = False  # whether it takes a convolution as a matrix product of patches

    def write_product(self, writer: Writer, layer: Layer, values: Any) -> Any:
        """A linear layer without its bias, if that is not a plain MatMul."""

    def write_rows(self, writer: Writer, table: Layer, indices: Any) -> Any:
        """An embedding's output, if it has another way to look that up."""

    def write_codes(self, writer: Writer, table: Layer, reader: Layer) -> Any:
        """The unsigned codes of a table that is tied to `reader`, if this kernel stores them in another form."""


@dataclass(frozen=True, eq=False)
class LayerKernel(Kernel):
    takes_float8: bool = False

    def _takes(self, format: Format) -> bool:
        return super()._takes(format) or (self.takes_float8 and format.bits == 8 and not format.element.is_uniform)


class _Residual(LayerKernel):
    """A convolution that absorbs an addition, if the other input is quantized."""

    _is_noticed_upstream = False


class _OperatorKernel(Kernel):
    def _must_quantize(self, variable: Variable) -> bool:
        return True  # so a constant operand, which nothing quantizes, keeps it float


def layer_pattern(kind: str, name: str = "") -> Pattern:
    return Pattern(
        _TYPES.get(kind, kind), name=name, where=lambda op: any(layer.kind == kind for layer in layers_of(op))
    )


def described_kernels(target: Chip, names: Mapping[str, str] = {}, *, has_float8: bool = True) -> list[Kernel]:
    """`names` are the runtime's, by the kind of layer or the type of operator."""
    kernels = list[Kernel]()
    shared: dict[str, Any] = {"bits": target.kernel_bits, "takes_float8": has_float8 and target.bias_bits is None}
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
    return [*kernels, replace(Kernel.FLOAT, check=_check_static) if target.static_graph else Kernel.FLOAT]


def _check_static(op: Operation) -> str | None:
    return "it runs no control flow" if op.subgraphs or op.type == "fxq.linear_attention" else None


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
