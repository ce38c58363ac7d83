"""A short description of a runtime or a chip that reads ONNX. Users know it as `fxq.Target`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import get_args

from fxq.errors import FxqError, check_choice
from fxq.ir import operators
from fxq.ir.layers import Kind
from fxq.numerics.formats import Format
from fxq.planning.kernels import Kernel
from fxq.planning.schemes import ACTIVATIONS, BLOCKED_WEIGHTS, WEIGHTS

FILE_FORMATS = ("qdq", "encodings", "ncnn")
_KINDS = get_args(Kind)
_LAYER_FIELDS = ("layers", "integer_layers", "requantizing_layers", "per_tensor_layers")
_OPERATOR_FIELDS = ("integer_operators", "shared_scale_operators", "fused_activations")
FORMAT_FIELDS = ("weights", "activations", "blocked_weights")


@dataclass(frozen=True)
class Chip:
    """The short way to describe a chip or a runtime that reads ONNX. Derive one with `dataclasses.replace`.

    The kinds of layer are conv, conv_transpose, linear, matmul, embedding, recurrent and custom. Operators go by their
    type in a normalized graph.

    Attributes:
        schemes: the names of those that it runs, from narrow to wide, or None for any.
        weights: the format of weights. A scheme's name sets only the bits.
        activations: the same for activations.
        blocked_weights: the same for weights below 8 bits that meet float activations.
        ragged_blocks: whether a row's last block may be short. If not, a layer that blocks do not fit takes 8 bits.
        widest_weights: the most bits that a weight may use beside activations of up to 8.
        bias_bits: the width of an integer kernel's bias, or None for a float one.
        kernel_bits: the widest format that its integer kernels take.
        layers: the kinds of layer that are quantized.
        integer_layers: those that have an integer kernel.
        requantizing_layers: those whose kernel writes only quantized output, and takes one zero point for the weight.
        per_tensor_layers: those whose weight takes one scale. "grouped_conv" names the groups that are not depthwise.
        integer_operators: operators without weights that run on integers, between quantizers.
        shared_scale_operators: those among them whose inputs and output must have one scale.
        fixed_ranges: for those among them whose output has a fixed grid, its two ends.
        fused_activations: what a kernel applies before it quantizes its output.
        quantizes_skips: whether a convolution absorbs a residual addition whose other input is quantized.
        saturates_pairs: whether it may run on the kernels that `fxq.numerics.pairs` describes.
        static_graph: whether it needs fixed shapes, and no control flow.
        file_format: what `export` writes by default: "qdq", "encodings" or "ncnn".
        runtime: "onnxruntime", "openvino", "tensorrt", "qnn", "qnn-int" or "ncnn" for that runtime's further kernels
            and its workarounds, and for `verify` to run there if it can. "other" follows ONNX to the letter.
        kernels: further ones, which are tried before those that the other fields stand for.

    Raises:
        FxqError: if a field is of the wrong kind, or names what does not exist.
    """

    name: str
    _: KW_ONLY
    schemes: Collection[str] | None = ("w8a8",)
    weights: Format = WEIGHTS
    activations: Format = ACTIVATIONS
    blocked_weights: Format = BLOCKED_WEIGHTS
    ragged_blocks: bool = True
    widest_weights: int = 16
    bias_bits: int | None = 32
    kernel_bits: int = 8
    layers: Collection[str] = _KINDS
    integer_layers: Collection[str] = ("conv", "linear")
    requantizing_layers: Collection[str] = ()
    per_tensor_layers: Collection[str] = ()
    integer_operators: Collection[str] = ()
    shared_scale_operators: Collection[str] = ()
    fixed_ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict, hash=False)
    fused_activations: Collection[str] = operators.CLAMPS
    quantizes_skips: bool = False
    saturates_pairs: bool = False
    static_graph: bool = False
    file_format: str = "qdq"
    runtime: str = "other"
    kernels: Sequence[Kernel] = ()

    def __post_init__(self) -> None:
        for name in ("schemes", *_LAYER_FIELDS, *_OPERATOR_FIELDS):
            if isinstance(value := getattr(self, name), str):
                raise FxqError(f"A target's {name} is a list of names, such as [{value!r}].")
            if value is not None:
                object.__setattr__(self, name, tuple(sorted(value) if isinstance(value, set) else value))
        object.__setattr__(self, "fixed_ranges", {type: tuple(ends) for type, ends in self.fixed_ranges.items()})
        if not all(isinstance(getattr(self, name), Format) for name in FORMAT_FIELDS):
            raise FxqError(f"A target's {', '.join(FORMAT_FIELDS)} are Formats, such as Format(8, symmetric=True).")
        for name in _LAYER_FIELDS:
            for kind in getattr(self, name):
                check_choice(
                    "kind of layer", kind, (*_KINDS, "grouped_conv") if name == "per_tensor_layers" else _KINDS
                )
        for type in (*self.integer_operators, *self.fused_activations):
            operators.overloads(type)
        for type in (*self.shared_scale_operators, *self.fixed_ranges):
            check_choice("integer operator", type, self.integer_operators)
        if self.bias_bits not in (None, *range(8, 33)):
            raise FxqError(f"A bias has 8 to 32 bits, or None for float, not {self.bias_bits!r}.")
        check_choice("file format", self.file_format, FILE_FORMATS)
        if not isinstance(self.kernels, list | tuple) or not all(isinstance(k, Kernel) for k in self.kernels):
            raise FxqError("A target's kernels is a list, such as [Kernel('table', Pattern('tanh'))].")
        object.__setattr__(self, "kernels", tuple(self.kernels))
