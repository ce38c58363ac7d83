"""The description of a runtime."""

import dataclasses
import functools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, get_args

from fxq.errors import FxqError, check_choice
from fxq.ir import operators
from fxq.ir.graph import Graph
from fxq.ir.layers import Kind
from fxq.ir.plan import Plan
from fxq.numerics.formats import Format
from fxq.planning.kernels import Kernel
from fxq.planning.schemes import Scheme, name_of, named_scheme
from fxq.targets.planning import survey
from fxq.targets.runtime import RUNTIMES, Runtime
from fxq.targets.shorthand import kernels_of_fields

FILE_FORMATS = ("qdq", "encodings", "ncnn")
BUILT_IN: dict[str, "Target"] = {}  # filled by `fxq.targets`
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
        runtime: "onnxruntime", "openvino", "tensorrt", "qnn", "qnn-int" or "ncnn" for that runtime's further kernels
            and its workarounds, and for `verify` to run there if it can. "other" follows ONNX to the letter.
        kernels: further ones, which are tried before those that the other fields stand for.

    Raises:
        FxqError: if a field is of the wrong kind, or names what does not exist.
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
    kernels: Sequence[Kernel] = ()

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
        check_choice("runtime", self.runtime, RUNTIMES)
        for name in self.schemes or ():
            self._scheme(name)
        if not isinstance(self.kernels, list | tuple) or not all(isinstance(own, Kernel) for own in self.kernels):
            raise FxqError("A target's kernels is a list, such as [Kernel('table', Pattern('tanh'))].")
        object.__setattr__(self, "kernels", tuple(self.kernels))
        names = [kernel.name for kernel in self._kernels] if self.kernels else []
        if repeated := [name for name in names if names.count(name) > 1]:
            raise FxqError(f"The target {self.name!r} has two kernels named {repeated[0]!r}. Rename one.")

    @staticmethod
    def named(name: str) -> "Target":
        """A built-in target.

        Raises:
            FxqError: if there is none of that name.
        """
        check_choice("target", name, BUILT_IN)
        return BUILT_IN[name]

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

    @property
    def _runtime(self) -> Runtime:
        return RUNTIMES[self.runtime]

    @property
    def _kernels(self) -> tuple[Kernel, ...]:
        """All of them, in the order in which they are tried."""
        return _all_kernels(self)

    def _plan(self, graph: Graph) -> Plan["Target"]:
        """A fresh one, with the decisions of the graph's present one."""
        decided = {name: str(choice.reason) for name, choice in (graph._plan or {}).items() if choice._is_decided}
        return survey(graph, self, decided)

    def _plan_for(self, graph: Graph) -> Plan["Target"]:
        """The graph's own, unless it was placed for another target."""
        return plan if (plan := graph.plan) and plan.target == self else self._plan(graph)

    def _as_data(self) -> dict[str, Any]:
        """Without `kernels`, which are code."""
        fields = dataclasses.asdict(dataclasses.replace(self, kernels=()))
        return {name: value for name, value in fields.items() if name != "kernels"}

    @staticmethod
    def _from_data(data: str | Mapping[str, Any]) -> "Target":
        if isinstance(data, str):
            return Target.named(data)
        fields: dict[str, Any] = {**data, **{name: Format(**data[name]) for name in _FORMAT_FIELDS}}
        return Target(**fields)


@functools.lru_cache(maxsize=64)
def _all_kernels(target: Target) -> tuple[Kernel, ...]:
    own = (dataclasses.replace(kernel, bits=kernel.bits or target.kernel_bits) for kernel in target.kernels)
    listed = kernels_of_fields(target)
    special = {kernel.name: kernel for kernel in target._runtime.kernels(target, listed)}
    return (*own, *special.values(), *(kernel for kernel in listed if kernel.name not in special))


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
