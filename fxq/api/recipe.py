"""The options of `quantize` and `prepare_qat`, checked before any work is done or a one-shot generator is touched."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fxq.api.targets import DEFAULT_TARGET, TargetLike, backend_for
from fxq.calibration.ranges import METHODS
from fxq.capture.axes import DynamicShapes
from fxq.capture.batches import Select
from fxq.capture.ends import BOTH_ENDS, Ends
from fxq.capture.pixels import Pixels
from fxq.errors import FxqError, check_choice, first_line
from fxq.passes.allocation import Goal
from fxq.passes.efforts import EFFORTS, PASSES, requested_passes
from fxq.passes.protocol import Pass
from fxq.planning.backend import Backend
from fxq.planning.overrides import Overrides, parse_overrides
from fxq.planning.planner import Planner
from fxq.planning.schemes import Scheme


@dataclass(frozen=True)
class Recipe:
    target: TargetLike = DEFAULT_TARGET
    scheme: str | Scheme | None = None
    effort: str = "balanced"
    passes: Sequence[Pass | str] = ()
    ranges: str | None = None
    overrides: Overrides | None = None
    min_sqnr: float | None = None
    metric: Callable[[nn.Module], float] | None = None
    max_drop: float | None = None
    max_size: float | None = None
    outputs: Sequence[str] | None = None
    inputs: Select | None = None
    pixels: Sequence[Any] | None = None
    integer_outputs: bool = False
    dynamic_shapes: DynamicShapes = None
    submodules: Sequence[str | type] | None = None
    steps: int | None = None
    device: str | torch.device | None = None
    distributed: bool = True
    progress: bool | None = None
    ends: Ends = BOTH_ENDS  # not an option

    @staticmethod
    def of(options: Mapping[str, Any], others: Sequence[str] = ()) -> "Recipe":
        """`others` are the caller's further options, to suggest for a misspelled one."""
        valid = [field.name for field in dataclasses.fields(Recipe) if field.name != "ends"]
        for name in options:
            check_choice("option", name, [*valid, *others])
        return Recipe(**options)

    @property
    def planner(self) -> Planner:
        backend = backend_for(self.target)
        scheme = self._default_scheme(backend) if self.scheme is None else self.scheme
        return Planner(backend, backend._scheme(scheme), self.ends, self.integer_outputs)

    @property
    def goal(self) -> Goal:
        max_bytes = None if self.max_size is None else self.max_size * 1e6
        goal = Goal(self.min_sqnr, self.metric, self.max_drop, max_bytes, self.scheme is None and max_bytes is None)
        # Headroom costs nothing when deployed, so a budget takes it before any layer is raised.
        return dataclasses.replace(goal, headroom=self.ranges is None and (self.effort != "fast" or goal.is_budget))

    def _default_scheme(self, backend: Backend) -> str:
        """Within a size, float activations are the most accurate. So they are where no pass may add an operation."""
        prefers_floats = (self.max_size is not None and not self.integer_outputs) or not backend._holds_graph
        wanted = ["w8", "w4", "w8a8"] if prefers_floats else ["w8a8"]
        offered = backend._scheme_names() or wanted
        return next(name for name in (*wanted, *offered) if name in offered)

    def __post_init__(self) -> None:
        parse_overrides(self.overrides, self.planner.backend)
        requested_passes(self.passes, PASSES)
        check_choice("effort", self.effort, EFFORTS)
        check_choice("range method", "minmax" if self.ranges is None else self.ranges, METHODS)
        if self.steps is not None and (self.effort != "best" or type(self.steps) is not int or self.steps < 1):
            raise FxqError(f"steps={self.steps!r} must be a positive integer, and goes with effort='best'.")
        if self.outputs is not None and not (
            isinstance(self.outputs, list | tuple)
            and self.outputs
            and all(isinstance(name, str) for name in self.outputs)
        ):
            raise FxqError(f"outputs is a list of names, such as ['logits'], not {self.outputs!r}.")
        self._check_budget()
        self._check_interface()
        try:
            torch.zeros(1, device=self.device).item()  # the meta device has no values
        except (RuntimeError, AssertionError, TypeError, ImportError) as error:
            raise FxqError(
                f"Cannot use device {self.device!r}: {first_line(error)}. Valid: 'cpu', or 'cuda' with a GPU."
            ) from error

    def refuse_integer_interface(self) -> None:
        if self.pixels is not None or self.integer_outputs:
            raise FxqError("pixels and integer_outputs are for `quantize` of a whole model. Leave them out here.")

    def _check_budget(self) -> None:
        for name, value in (("min_sqnr", self.min_sqnr), ("max_drop", self.max_drop), ("max_size", self.max_size)):
            if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise FxqError(f"{name} must be a number of at least 0, not {value!r}.")
        if (self.metric is None) != (self.max_drop is None) or not (self.metric is None or callable(self.metric)):
            raise FxqError("metric, a function from a model to a score where higher is better, goes with max_drop.")
        if self.max_size is not None and self.submodules is not None:
            raise FxqError("max_size is for a whole model's file. With submodules, name a narrower scheme instead.")
        if self.metric is not None and self.submodules is not None:
            raise FxqError("A metric scores a whole model. With submodules, use min_sqnr, which holds for each part.")

    def _check_interface(self) -> None:
        if self.pixels is not None:
            Pixels.of(self.pixels)
        if self.submodules is not None:
            self.refuse_integer_interface()
        backend, scheme = self.planner.backend, self.planner.scheme
        if not backend._holds_graph and (self.submodules is not None or self.pixels or self.integer_outputs):
            raise FxqError(
                f"The target {backend.name!r} runs the whole model's own code. Leave out submodules, pixels and "
                "integer_outputs; overrides keep layers float."
            )
        calibrated = None if scheme.dynamic else scheme.activations
        if self.integer_outputs and not (calibrated and calibrated.element.is_uniform):
            raise FxqError("integer_outputs needs a scheme with calibrated integer activations, such as 'w8a8'.")
