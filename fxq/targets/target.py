"""The description of a runtime."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, get_args

from fxq.errors import FxqError, check_choice
from fxq.ir import operators
from fxq.ir.layers import Kind, Layer
from fxq.numerics.formats import Format
from fxq.targets.schemes import Scheme, name_of, named_scheme

FILE_FORMATS = ("qdq", "encodings", "ncnn")
_RUNTIMES = ("onnxruntime", "openvino", "other")
_KINDS = get_args(Kind)
_LAYER_FIELDS = ("layers", "integer_layers", "requantizing_layers", "per_tensor_layers")
_OPERATOR_FIELDS = ("integer_operators", "shared_scale_operators", "fused_activations")
_FORMAT_FIELDS = ("weights", "activations", "blocked_weights")


@dataclass(frozen=True)
class Target:
    """What a runtime or a chip computes. Derive one from another with `dataclasses.replace`.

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
        runtime: "onnxruntime" or "openvino" if `verify` can run its files there, otherwise "other". Files for
            "onnxruntime" are laid out for that runtime's fusions, and steer clear of the faulty ones.
    """

    name: str
    _: KW_ONLY
    schemes: Collection[str] | None = ("w8a8",)
    weights: Format = field(default=Format(symmetric=True, granularity="channel"))
    activations: Format = field(default=Format())
    blocked_weights: Format = field(default=Format(granularity=32))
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

    def __post_init__(self) -> None:
        for name in ("schemes", *_LAYER_FIELDS, *_OPERATOR_FIELDS):
            if isinstance(value := getattr(self, name), str):
                raise FxqError(f"A target's {name} is a list of names, such as [{value!r}].")
            if value is not None:
                object.__setattr__(self, name, tuple(sorted(value) if isinstance(value, set) else value))
        object.__setattr__(self, "fixed_ranges", {type: tuple(ends) for type, ends in self.fixed_ranges.items()})
        if not all(isinstance(getattr(self, name), Format) for name in _FORMAT_FIELDS):
            raise FxqError(f"A target's {', '.join(_FORMAT_FIELDS)} are Formats, such as Format(8, symmetric=True).")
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
        check_choice("runtime", self.runtime, _RUNTIMES)
        for name in self.schemes or ():
            self._scheme(name)

    @staticmethod
    def named(name: str) -> "Target":
        """A built-in target."""
        from fxq.targets.runtimes import target_from

        return target_from(name)

    def _scheme(self, choice: str | Scheme) -> Scheme:
        """A scheme in this target's formats, or a refusal that names the nearest it has."""
        is_own = isinstance(choice, Scheme)
        scheme = choice if isinstance(choice, Scheme) else self._named(choice)
        if self.schemes is not None and name_of(scheme) not in self.schemes:
            nearest = min(self.schemes, key=lambda name: _distance(name, name_of(scheme)), default=None)
            raise FxqError(
                f"The target {self.name!r} cannot run {name_of(scheme)}. The nearest that it can is {nearest!r}; "
                f"it has {', '.join(self.schemes)}."
            )
        if is_own and self.schemes is not None and not _fits(scheme, own := self._named(name_of(scheme))):
            raise FxqError(
                f"The target {self.name!r} needs weights {own.weights} and activations {own.activations or 'float'}. "
                f"Use scheme={name_of(scheme)!r}."
            )
        return scheme

    def _named(self, name: str) -> Scheme:
        return named_scheme(name, self.weights, self.activations, self.blocked_weights)

    def _has_kernel(self, kind: Kind, weights: Format, activations: Format) -> bool:
        has_one_zero_point = weights.symmetric or weights.granularity == "tensor"
        runs_floats = self.runtime != "onnxruntime" and self.bias_bits is None
        return (
            kind in self.integer_layers
            and max(weights.bits, activations.bits) <= self.kernel_bits
            and weights.block is None
            and (runs_floats or not (weights.exponent_bits or activations.exponent_bits))
            and (has_one_zero_point or kind not in self.requantizing_layers)
        )

    def _may_unfold(self, layer: Layer) -> bool:
        """Whether a convolution can go out as a matrix product, whose integer kernel writes floats."""
        return self.runtime == "onnxruntime" and layer.cuts_patches and "linear" not in self.requantizing_layers

    def _may_saturate(self, layer: Layer, weights: Format, activations: Format) -> bool:
        return (
            self.saturates_pairs
            and self._has_kernel(layer.kind, weights, activations)
            and (weights.bits, weights.symmetric, activations.bits) == (8, True, 8)
            and not layer.is_depthwise  # those kernels widen to 16 bits first
        )

    def _widest_weights(self, layer: Layer) -> int:
        """OpenVINO has no kernel for unsigned weights, and pads odd channels, which shifts the pairs."""
        if self.runtime == "openvino" and self.saturates_pairs and layer.kind != "linear" and not layer.is_depthwise:
            is_pairable = layer.kind == "conv" and not layer.reads_pixels and layer.weight.shape[1] % 2 == 0
            return min(self.widest_weights, 8 if is_pairable else 7)
        return self.widest_weights

    def _weight_only_input(self, kind: Kind, weights: Format) -> Format | None:
        """The format to which ONNX Runtime's MatMulNBits rounds its float input, if that is the kernel."""
        block = weights.block or 32
        is_packed = kind == "linear" and weights.bits <= 8 and not weights.exponent_bits
        if self.runtime == "onnxruntime" and is_packed and block in (16, 32, 64, 128, 256):
            return Format(8, symmetric=True, granularity=block)
        return None

    def _as_data(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @staticmethod
    def _from_data(data: Mapping[str, Any]) -> "Target":
        fields: dict[str, Any] = {**data, **{name: Format(**data[name]) for name in _FORMAT_FIELDS}}
        return Target(**fields)


def _fits(scheme: Scheme, own: Scheme) -> bool:
    """Whether `scheme` asks for nothing that the target's `own` formats lack."""
    return all(
        (asked.symmetric or not offered.symmetric)
        and (asked.power_of_two or not offered.power_of_two)
        and asked.granularity in (offered.granularity, *(["tensor"] if offered.block is None else []))
        for asked, offered in ((scheme.weights, own.weights), (scheme.activations, own.activations))
        if asked and offered
    ) and (scheme.activations and scheme.activations.rounding) == (own.activations and own.activations.rounding)


def _distance(one: str, other: str) -> tuple[int, int]:
    """First by whether both quantize activations, then by bits, where too few weigh more than too many."""
    first, second = ([8, 8] if "fp8" in name else list(map(int, re.findall(r"\d+", name))) for name in (one, other))
    gaps = (a - b if a >= b else 3 * (b - a) for a, b in zip(first, second, strict=False))
    return abs(len(first) - len(second)), 2 * sum(gaps) + (("fp8" in one) != ("fp8" in other))
