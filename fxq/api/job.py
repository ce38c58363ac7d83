"""From a normalized float graph to a refined one: the steps that `quantize` and `prepare_qat` share."""

import dataclasses
from collections.abc import Mapping

import torch

from fxq.api.recipe import Recipe
from fxq.calibration.calibrator import recalibrate
from fxq.calibration.reservoir import Sample
from fxq.execution.executor import Executor, Observers
from fxq.execution.figures import OutputError, worst_of
from fxq.execution.sample import pieces
from fxq.ir.graph import Graph
from fxq.passes.allocation import allocate, fastest
from fxq.passes.efforts import (
    PASSES,
    TRAINABLE_PASSES,
    passes_of_effort,
    requested_passes,
    trainable_passes_of_effort,
)
from fxq.passes.protocol import is_narrow
from fxq.passes.replanning import Assignment
from fxq.passes.size_budget import check_size, within_size
from fxq.passes.smoothquant import complete_smoothing
from fxq.passes.trials import refine
from fxq.planning.backend import Schemes
from fxq.planning.overrides import resolve_overrides
from fxq.planning.planner import Planner
from fxq.planning.schemes import widths
from fxq.training.decomposing import place_or_refuse


class Job:
    """For `quantize`. Call `placed`, calibrate with `observers`, and then call `finished`."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._goal = recipe, recipe.goal
        self._schemes: Assignment = {}

    def placed(self, source: Graph) -> Graph:
        """With quantizers for the scheme that shapes alone call for."""
        self._source, planner, goal = source, self._recipe.planner, self._goal
        if goal.max_bytes is not None:
            planner = within_size(planner, goal.max_bytes, self._placed)
        graph = self._placed(planner)
        if goal.chooses_scheme:
            before, (planner, self._schemes, why) = planner, fastest(graph, planner, self._recipe.overrides)
            if planner != before or self._schemes:
                graph = self._placed(planner, self._schemes, why)
        self._start(planner)
        return graph

    @property
    def effort(self) -> str:
        return self._recipe.effort

    def observers(self, graph: Graph) -> Observers:
        return next((work._calibration_observers(graph) for work in (*self._passes, *self._requested)), {})

    def finished(self, graph: Graph, sample: Sample) -> tuple[Graph, list[OutputError]]:
        graph, errors = self._allocated(graph, self._refined(graph, sample), sample)
        if self._goal.max_bytes is not None:
            check_size(graph, self._goal.max_bytes)
        graph._sample = [tensor.to("cpu", copy=True) for tensor in next(pieces(graph, sample.typical[0], 2)).inputs]
        graph._extremes = [batch.to(torch.device("cpu")).inputs for batch in sample.extremes]
        return graph, errors

    def _allocated(self, graph: Graph, errors: list[OutputError], sample: Sample) -> tuple[Graph, list[OutputError]]:
        def restart(planner: Planner, schemes: Assignment, why: Mapping[str, str]) -> tuple[Graph, list[OutputError]]:
            fresh = self._placed(planner, schemes, why)
            self._start(planner)
            recalibrate(fresh, sample.batches, self._recipe.ranges or "minmax", keeps_unreached=False)
            if observers := self.observers(fresh):
                Executor(fresh).observe(sample.batches, observers)
            return fresh, self._refined(fresh, sample)

        # With fewer bits the user has asked for the error, and with passes of their own for just those.
        has_few_bits = min(widths(self._planner.scheme)) < 8 or is_narrow(graph.modules())
        if not (self._passes or self._requested or has_few_bits) and (worst := worst_of(errors)).is_far:
            graph._notes.append(f"effort='fast' gave only {worst.worst_db:.1f} dB, so 'balanced' was used.")
            self._recipe = dataclasses.replace(self._recipe, effort="balanced")
            self._goal = self._recipe.goal
            self._start(self._planner)
            errors = self._refined(graph, sample)
        if self._recipe.effort == "fast" and not self._goal.is_budget:
            return graph, errors
        return allocate(
            graph, errors, sample, self._planner, self._recipe.overrides, self._goal, self._schemes, restart
        )

    def _placed(
        self, planner: Planner, schemes: Assignment | None = None, why: Mapping[str, str] | None = None
    ) -> Graph:
        graph = self._source._fork()
        overridden = {op: schemes[name] for name, op in graph.operations.items() if schemes and name in schemes}
        overridden |= resolve_overrides(graph, self._recipe.overrides, planner.backend)
        self._place(graph, planner, overridden, why)
        return graph

    def _place(self, graph: Graph, planner: Planner, overridden: Schemes, why: Mapping[str, str] | None) -> None:
        planner.place(graph, planner.rewrite(graph, overridden), why)

    def _start(self, planner: Planner) -> None:
        """With fresh passes, since a pass remembers what it has observed."""
        recipe = self._recipe
        self._planner, self._requested = planner, requested_passes(recipe.passes, PASSES)
        self._passes = passes_of_effort(
            recipe.effort, recipe.ranges, recipe.steps, planner, recipe.overrides, self._goal.max_bytes
        )

    def _refined(self, graph: Graph, sample: Sample) -> list[OutputError]:
        return refine(graph, sample, self._passes, self._requested, headroom=self._goal.headroom)


class TrainingJob(Job):
    """For `prepare_qat`. No rewrite would reach the user's code that training runs, and error has no floor."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._goal = dataclasses.replace(self._goal, chooses_scheme=False)

    def _allocated(self, graph: Graph, errors: list[OutputError], sample: Sample) -> tuple[Graph, list[OutputError]]:
        if self._goal.is_budget:
            graph, errors = allocate(graph, errors, sample, self._planner, self._recipe.overrides, self._goal, {}, None)
        if self._passes or self._requested:
            complete_smoothing(graph)
        return graph, errors

    def _place(self, graph: Graph, planner: Planner, overridden: Schemes, why: Mapping[str, str] | None) -> None:
        place_or_refuse(graph, planner, overridden)

    def _start(self, planner: Planner) -> None:
        recipe = self._recipe
        self._planner, self._requested = planner, requested_passes(recipe.passes, TRAINABLE_PASSES)
        self._passes = trainable_passes_of_effort(recipe.effort, recipe.ranges, recipe.steps, planner)
