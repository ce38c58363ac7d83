"""What a runtime will make of each operation. Quantizers are inserted from it, and files store it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from fxq.numerics.formats import Format
from fxq.numerics.quantizers import ActivationQuantizer, DynamicQuantizer, WeightQuantizer


@dataclass(frozen=True)
class Quantization:
    """How one tensor is quantized. Two are equal if a kernel cannot tell them apart.

    Attributes:
        kind: whether its scale is calibrated, computed at run time, or stored with a constant.
        fixed: the two ends of its range, if that needs no calibration.
        paired: whether a weight starts out limited as `fxq.numerics.pairs` describes.
    """

    format: Format
    kind: Literal["activation", "dynamic", "weight"] = "activation"
    fixed: tuple[float, float] | None = field(default=None, compare=False)
    paired: bool = field(default=False, compare=False)

    @staticmethod
    def of(quantizer: object) -> Quantization | None:
        """None for a float tensor, and for a bias, which follows its layer."""
        match quantizer:
            case ActivationQuantizer():
                return Quantization(quantizer.format, fixed=quantizer.fixed)
            case DynamicQuantizer():
                return Quantization(quantizer.format, "dynamic")
            case WeightQuantizer():
                return Quantization(quantizer.format, "weight", paired=bool(quantizer.paired))
        return None


TransformKind = Literal["scale", "shift", "rotation", "copies"]


@dataclass(frozen=True)
class Transform:
    """An operation's part in the transforms of channels.

    Attributes:
        kinds: those that were folded into its constants, or the one that it was inserted for.
        inserted: whether fxq put it before a layer's input, or after a layer's output. None for the model's own.
    """

    kinds: tuple[TransformKind, ...]
    inserted: Literal["before", "after"] | None = None


@dataclass(frozen=True)
class Choice:
    """How an operation runs: on a kernel, or in float.

    Attributes:
        operations: the names of all that the kernel computes at once, in order.
        kernel: its name, or None for float.
        reason: why the operation is float, or None.
        requantizes: whether the kernel writes integers, so that nothing may come between it and the next quantizer.
        inputs: port by port, how the operation's inputs are quantized. None stands for float.
        output: how it quantizes its result, if it does so itself.
        bias_bits: the width of its bias, or None for a float one.
        shares_scale: whether the kernel's inputs and output have one scale.
        saturates: whether pairs of weights may overflow, as `fxq.numerics.pairs` describes.
        writes_nodes: whether the kernel writes this operation's result with nodes of its own.
        pinned: whether it is float by decision, and so stays float whatever kernels there are.
        transform: what the transforms of channels have done to it, or None.
    """

    operations: tuple[str, ...] = ()
    kernel: str | None = None
    reason: str | None = None
    requantizes: bool = False
    inputs: tuple[Quantization | None, ...] = ()
    output: Quantization | None = None
    bias_bits: int | None = None
    shares_scale: bool = False
    saturates: bool = False
    writes_nodes: bool = False
    pinned: bool = False
    transform: Transform | None = None

    def __repr__(self) -> str:
        return self.kernel or f"float: {self.reason}"


B = TypeVar("B", covariant=True)


@dataclass(frozen=True, repr=False)
class Plan(Mapping[str, Choice], Generic[B]):
    """A `Choice` for each operation but the quantizers, by its name.

    Attributes:
        backend: the `Backend` whose kernels it names.
        outputs: how the graph's outputs are quantized, for those that a file gives as integers.
    """

    backend: B
    choices: Mapping[str, Choice]
    outputs: Mapping[str, Quantization] = field(default_factory=dict)

    @property
    def target(self) -> Any:
        """What was passed as `target=`: a `Target`, or the back end itself."""
        return getattr(self.backend, "target", self.backend)

    @property
    def pinned(self) -> dict[str, str]:
        """The reason for each operation that is float by decision."""
        return {name: str(choice.reason) for name, choice in self.items() if choice.pinned}

    @property
    def transforms(self) -> dict[str, Transform]:
        return {name: choice.transform for name, choice in self.items() if choice.transform}

    def with_transforms(self, transforms: Mapping[str, Transform]) -> Plan[B]:
        if self.transforms == transforms:
            return self
        choices = {name: dataclasses.replace(choice, transform=transforms.get(name)) for name, choice in self.items()}
        return dataclasses.replace(self, choices=choices)

    def as_data(self) -> dict[str, Any]:
        """For JSON, without the back end. Each quantization stands once, and the choices hold its index."""
        table: dict[tuple[Any, ...], int] = {}

        def index(used: Quantization | None) -> int | None:
            return table.setdefault(tuple(vars(used).values()), len(table)) if used else None

        choices = {
            name: {key: value for key, value in vars(choice).items() if value}
            | {"inputs": list(map(index, choice.inputs)), "output": index(choice.output)}
            | ({"transform": dataclasses.astuple(choice.transform)} if choice.transform else {})
            for name, choice in self.items()
        }
        outputs = {name: index(used) for name, used in self.outputs.items()}
        quantizations = [[dataclasses.asdict(format), *rest] for format, *rest in table]
        return {"quantizations": quantizations, "choices": choices, "outputs": outputs}

    @staticmethod
    def from_data(data: Mapping[str, Any], backend: Any, renamed: Callable[[str], str] = str) -> Plan[Any]:
        table: dict[int | None, Any] = {None: None}
        for index, (format, kind, fixed, paired) in enumerate(data["quantizations"]):
            table[index] = Quantization(Format(**format), kind, fixed and tuple(fixed), paired)
        choices = {
            renamed(name): dataclasses.replace(
                Choice(**fields),
                operations=tuple(map(renamed, fields["operations"])),
                inputs=tuple(table[index] for index in fields["inputs"]),
                output=table[fields["output"]],
                transform=(saved := fields.get("transform")) and Transform(tuple(saved[0]), saved[1]),
            )
            for name, fields in data["choices"].items()
        }
        return Plan(backend, choices, {name: table[index] for name, index in data["outputs"].items()})

    def __getitem__(self, operation: Any) -> Choice:
        return self.choices[getattr(operation, "name", operation)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.choices)

    def __len__(self) -> int:
        return len(self.choices)

    def __bool__(self) -> bool:
        return True

    def __deepcopy__(self, memo: dict[int, Any]) -> Plan[B]:
        return self

    def __repr__(self) -> str:
        return "\n".join(f"{name}: {choice!r}" for name, choice in self.items())
