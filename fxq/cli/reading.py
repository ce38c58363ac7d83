"""The batches that were read, and the words that tell the user so."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fxq.errors import some

_MOST_LISTED = 8


@dataclass(frozen=True)
class Reading:
    """`taken` and `passed_over` are phrases, such as "64 of 900 images in photos" and "2 .txt files"."""

    batches: Iterator[Any]
    taken: str
    passed_over: Sequence[str] = ()

    def __str__(self) -> str:
        others = "; ".join(self.passed_over[:_MOST_LISTED]) + "; and more" * (len(self.passed_over) > _MOST_LISTED)
        return f"Read {self.taken}" + (f"\nPassed over {others}" if others else "")


def counted(count: int, noun: str, *, at_most: int | None = None) -> str:
    """Such as "1 image", or "64 of 9,000 images"."""
    share = f"{at_most:,} of " if at_most is not None and at_most < count else ""
    return f"{share}{count:,} {noun}{'s' * (count != 1)}"


def named(noun: str, names: Sequence[str]) -> str:
    """Such as "the columns 'id', 'url'"."""
    return f"the {noun}{'s' * (len(names) != 1)} {some((repr(name[:40]) for name in names), _MOST_LISTED)}"
