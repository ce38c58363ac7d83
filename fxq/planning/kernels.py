"""One thing that a runtime computes on quantized values."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from fxq.errors import FxqError, check_choice
from fxq.ir.layers import Layer, layers_of
from fxq.ir.views import Operation, Variable
from fxq.numerics.formats import Format
from fxq.planning.schemes import Scheme, widths
from fxq.planning.work import CONVERSION, USUAL_COST, size, work_in_float
from fxq.rewrite.pattern import Pattern

NO_KERNEL = "the target has no kernel for it"


class Operands(NamedTuple):
    """The formats that a layer multiplies."""

    weights: Format
    activations: Format | None
    dynamic: bool = False

    @staticmethod
    def of(scheme: Scheme) -> Operands:
        return Operands(scheme.weights, scheme.activations, scheme.dynamic)


class Situation(Protocol):
    """What a kernel may ask, while a plan is made and after."""

    def operands(self, layer: Layer) -> Operands | None:
        """None for a float layer."""

    def wants_integers(self, match: Match) -> bool:
        """Whether its output is quantized, or should be."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """One or several operators that a runtime computes on integers. A `Backend` or a `Target` lists them.

    The simulation computes them in float, between the quantizers of the kernel's inputs and output.

    Attributes:
        name: what the plan and the summary call it.
        pattern: the operators, as a normalized graph spells them. Nothing else may read what passes between them.
        schemes: the formats that it takes, as `Scheme`s. One without activations is for weights alone.
        bits: without `schemes`, it takes any integer format up to so many bits: by default 8, or a `Target`'s
            `kernel_bits`.
        check: takes the pattern's captures as keyword arguments, and returns why it cannot run there, or None.
        output: "quantized", or "float" if it writes floats.
        fuses: the activation functions that it applies before it quantizes its output. In a `Target`, by default its
            `fused_activations`.
        bias_bits: the width of its bias. By default that is float, or as a `Target`'s `bias_bits` says.
        saturates: whether it adds pairs of 8-bit products in 16 bits, as x86 does without VNNI.
        output_range: the two ends of its output's grid, if that is fixed.
        shares_scale: whether its inputs and output must have one scale.
        quantizes_inputs: whether it is worth quantizers of its own, as a kernel with a weight always is. Otherwise it
            runs only where its inputs are quantized anyway, and where a later kernel wants its quantized output.
        cost: roughly its time over that of its operators in float. It is left out where even a round trip to float
            would be faster.
        write: in a `Target`, `write(writer, op, *inputs)` returns the ONNX value that stands for the output of `op`,
            the pattern's root, from the values of the inputs that are not constant. By default the operators go out as
            they are.

    Raises:
        FxqError: if an attribute is of the wrong kind.
    """

    name: str
    pattern: Pattern
    _: KW_ONLY
    schemes: Sequence[Scheme] = ()
    bits: int | None = None
    check: Callable[..., str | None] | None = None
    output: Literal["quantized", "float"] = "quantized"
    fuses: Collection[str] = ()
    bias_bits: int | None = None
    saturates: bool = False
    output_range: tuple[float, float] | None = None
    shares_scale: bool = False
    quantizes_inputs: bool = False
    cost: float = USUAL_COST
    write: Callable[..., Any] | None = None

    FLOAT: ClassVar[Kernel]  # runs any operation in float

    # What only the built-in kernels vary.
    _is_noticed_upstream: ClassVar[bool] = True  # whether its inputs make the kernels before it write integers
    _has_one_width: ClassVar[bool] = False  # whether its operands, constants too, are converted to its output's bits

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not isinstance(self.pattern, Pattern):
            raise FxqError("A Kernel takes a name and a Pattern, such as Kernel('table', Pattern('tanh')).")
        Format(8 if self.bits is None else self.bits)
        if not isinstance(self.schemes, list | tuple) or not all(isinstance(s, Scheme) for s in self.schemes):
            raise FxqError(f"The schemes of {self.name!r} are a list, such as [Scheme(Format(8, symmetric=True))].")
        if isinstance(self.fuses, str):
            raise FxqError(f"What {self.name!r} fuses is a list of operators, such as [{self.fuses!r}].")
        check_choice("kind of output", self.output, ("quantized", "float"))
        if not (isinstance(self.cost, int | float) and self.cost >= 0):
            raise FxqError(f"The cost of {self.name!r} is its time over float's, such as 0.5, not {self.cost!r}.")
        if (self.output_range or self.shares_scale) and self.output == "float":
            raise FxqError(f"The kernel {self.name!r} writes floats, which have no grid. Drop one of the two.")
        if self.output_range is not None:
            if len(ends := tuple(map(float, self.output_range))) != 2 or not ends[0] <= 0 <= ends[1] > ends[0]:
                raise FxqError(f"The output_range of {self.name!r} must be two ends that hold zero, such as (0, 1).")
            object.__setattr__(self, "output_range", ends)

    def _matches(self, root: Operation, situation: Situation) -> Iterator[Match | str]:
        """Each way in which the pattern fits, or else why the kernel declines that."""
        for operations, captures in self.pattern._spans(root):
            match = Match(self, tuple(operations))
            yield self._refusal(match, situation) or (self.check and self.check(**captures)) or match

    def _refusal(self, match: Match, situation: Situation) -> str | None:
        inner = [variable for op in match.operations[:-1] for variable in op.outputs]
        if any(value.is_output or not set(value.consumers) <= set(match.operations) for value in inner):
            return "a value inside it is also read elsewhere"
        if len(match.root.outputs) > 1 or not (match.layers or match.edges):
            return "it has several outputs, or no float input"
        for layer in match.layers:
            if (operands := situation.operands(layer)) is None:
                return "its weight is float"
            if operands.dynamic and (self.output == "quantized" or match.edges):
                return "it needs calibrated scales"
            if reason := self._declines(operands):
                return reason
        return "a round trip to float is faster" if self.cost > 1 and self._is_slower_than_float(match) else None

    def _is_slower_than_float(self, match: Match) -> bool:
        read = [*(op.inputs[port] for op, port in match.edges), *(layer.input for layer in match.layers)]
        trip = CONVERSION * sum(map(size, [*read, match.root.output]))
        return (self.cost - 1) * sum(map(work_in_float, match.operations)) > trip

    def _declines(self, operands: Operands) -> str | None:
        weights, activations, _ = operands
        if self.schemes:
            is_listed = operands in map(Operands.of, self.schemes)
            return None if is_listed else f"it does not take weights {weights} with {activations or 'float'} inputs"
        if activations is None or activations.block:
            return "its input is float"
        if weights.block or not (self._takes(weights) and self._takes(activations)):
            return f"it does not take {activations if self._takes(weights) and not weights.block else weights}"
        if self.output == "quantized" and not (weights.symmetric or weights.granularity == "tensor"):
            return "it takes one zero point for the weight"
        return None

    def _takes(self, format: Format) -> bool:
        if self.schemes:
            return any(format == scheme.activations for scheme in self.schemes)
        return format.element.integer_bits <= self._most_bits

    @property
    def _most_bits(self) -> int:
        return max((bits for scheme in self.schemes for bits in widths(scheme)), default=self.bits or 8)

    def _suits(self, match: Match, format: Format) -> bool:
        """Whether a kernel that quantizes its own inputs should do so here."""
        return self._takes(format)

    def _must_quantize(self, variable: Variable) -> bool:
        return variable.is_tensor and variable.dtype.is_floating_point and not variable.is_constant

    def _operand_format(self, op: Operation, port: int, format: Format) -> Format:
        """For a kernel of one width that computes in `format`."""
        return format

    def _rounded_input(self, layer: Layer, weights: Format) -> Format | None:
        """The format to which it rounds a layer's float input by itself, if it does."""
        return None


class PlainKernel(Kernel):
    """Computes any operation that its `check` takes as it is, without quantizers."""


Kernel.FLOAT = PlainKernel("float", Pattern(None, name="op"), output="float", cost=1.0)


@dataclass(frozen=True)
class Match:
    """A kernel at some operations, of which the last is its pattern's root."""

    kernel: Kernel
    operations: tuple[Operation, ...]

    @property
    def root(self) -> Operation:
        return self.operations[-1]

    @property
    def layers(self) -> list[Layer]:
        return [layer for op in self.operations for layer in layers_of(op)]

    @property
    def edges(self) -> list[tuple[Operation, int]]:
        """The ports at which it reads quantized values from outside, apart from those of its layers."""
        return [
            (op, port)
            for op in self.operations
            if not layers_of(op)
            for port, variable in enumerate(op.inputs)
            if variable.producer not in self.operations and self.kernel._must_quantize(variable)
        ]
