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
from fxq.capture.detection import picks_nms_for_many_boxes, traceable_torchvision
from fxq.capture.shortcuts import outcome_for_many_rows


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
def watching_branches(forced: Mapping[Place, bool]) -> Iterator[tuple[list[Branch], list[Place]]]:
    """Yields two lists, which fill with those on the sizes of inputs, and with those on a number of selected rows.

    Checks of values pass, and other tests of values fail the trace. A test at one of the `forced` places has that
    outcome, whatever the example's size.
    """
    branches, shortcuts = list[Branch](), list[Place]()

    def decide(test: torch.SymBool | Tensor, frame: FrameType) -> bool | None:
        place = Place(frame.f_code.co_filename, frame.f_lineno, frame.f_lasti)
        if not is_user_file(place.file):
            return passing_outcome(frame) if isinstance(test, Tensor) else None
        if picks_nms_for_many_boxes(frame):
            return False
        if isinstance(test, Tensor) or (natural := internals.example_of(test)) is None:
            outcome = passing_outcome(frame)
            if outcome is None and (outcome := outcome_for_many_rows(test, frame)) is not None:
                shortcuts.append(place)
            return outcome
        outcome = forced.get(place, bool(natural))
        branches.append(Branch(place, outcome, condition := internals.as_condition(test, outcome)))
        # The tracer learns of an equality, which fixes or ties axes. The other conditions stay apart from its own.
        return None if place not in forced and internals.equates_sizes(condition) else outcome

    with internals.deciding_tests(decide), traceable_torchvision():
        yield branches, shortcuts
