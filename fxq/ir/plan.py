"""What a runtime will make of each operation."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar


@dataclass(frozen=True)
class Choice:
    """How some operations run: on one kernel, or in float.

    Attributes:
        operations: their names.
        kernel: the name of the kernel, or None for float.
        reason: why they are float, or None.
        requantizes: whether the kernel writes integers, so that nothing may come between it and the next quantizer.
    """

    operations: tuple[str, ...] = ()
    kernel: str | None = None
    reason: str | None = None
    requantizes: bool = False
    # For the rest of fxq
    _is_decided: bool = False  # the reason is a decision of placement, which the graph alone does not show
    _written_at: str | None = None  # the operation whose output the kernel writes with nodes of its own
    _saturates: bool = False  # pairs of weights may overflow, as `fxq.numerics.pairs` describes
    _bias_bits: int | None = None

    def __repr__(self) -> str:
        return self.kernel or f"float: {self.reason}"


T = TypeVar("T", covariant=True)


@dataclass(frozen=True, repr=False)
class Plan(Mapping[str, Choice], Generic[T]):
    """A `Choice` for each operation but the quantizers, by its name.

    Attributes:
        target: the `Target` that the graph was placed for.
    """

    target: T
    _choices: Mapping[str, Choice]

    def __getitem__(self, operation: Any) -> Choice:
        return self._choices[getattr(operation, "name", operation)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._choices)

    def __len__(self) -> int:
        return len(self._choices)

    def __bool__(self) -> bool:
        return True

    def __deepcopy__(self, memo: dict[int, Any]) -> "Plan[T]":
        return self

    def __repr__(self) -> str:
        return "\n".join(f"{name}: {choice!r}" for name, choice in self.items())
