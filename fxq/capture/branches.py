"""The branches that a model's own code takes, while it is traced."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from fxq._support import internals
from fxq.capture.assertions import passing_outcome
from fxq.capture.convert import is_user_file
from fxq.capture.detection import nms_without_shortcut, picks_nms_for_many_boxes


@dataclass(frozen=True)
class Place:
    file: str
    line: int
    instruction: int  # a line may hold several tests

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}"


@dataclass(frozen=True)
class Branch:
    """`condition` is on the tracer's symbols, and holds where the model goes the way that the trace went."""

    place: Place
    outcome: bool
    condition: Any


@contextmanager
def watching_branches(forced: Mapping[Place, bool]) -> Iterator[list[Branch]]:
    """Yields a list that fills with those on sizes. Checks of values pass, and other tests of values fail the trace.

    A test at one of the `forced` places has that outcome, whatever the example's size.
    """
    branches: list[Branch] = []

    def decide(test: torch.SymBool | Tensor, frame: FrameType) -> bool | None:
        if isinstance(test, Tensor):
            return passing_outcome(frame)
        if not is_user_file(frame.f_code.co_filename):
            return None
        if picks_nms_for_many_boxes(frame):
            return False
        if (natural := internals.example_of(test)) is None:
            return passing_outcome(frame)
        place = Place(frame.f_code.co_filename, frame.f_lineno, frame.f_lasti)
        outcome = forced.get(place, bool(natural))
        branches.append(Branch(place, outcome, condition := internals.as_condition(test, outcome)))
        # The tracer learns of an equality, which fixes or ties axes. The other conditions stay apart from its own.
        return None if place not in forced and internals.equates_sizes(condition) else outcome

    with internals.deciding_tests(decide), nms_without_shortcut():
        yield branches
