"""From a normalized float graph to a refined one: the steps that `quantize` and `prepare_qat` share."""

import dataclasses

import torch

from fxq.api.checkpoint_migration import accepting_backend
from fxq.api.recipe import Recipe
from fxq.calibration.calibrator import recalibrate
from fxq.calibration.reservoir import Sample
from fxq.execution.executor import Executor, Observers
from fxq.execution.figures import OutputError, worst_of
from fxq.execution.sample import pieces
from fxq.ir.graph import Graph
from fxq.passes.allocation import allocate, by_shapes, has_few_bits
from fxq.passes.efforts import (
    PASSES,
    TRAINABLE_PASSES,
    passes_of_effort,
    requested_passes,
    trainable_passes_of_effort,
)
from fxq.passes.replanning import Request
from fxq.passes.size_budget import check_size, within_size
from fxq.passes.smoothquant import complete_smoothing
from fxq.passes.trials import refine
from fxq.planning.overrides import resolve_overrides
from fxq.planning.schemes import name_of
from fxq.training.decomposing import place_or_refuse

Refined = tuple[Graph, list[OutputError]]


class Job:
    """For `quantize`. Call `placed`, calibrate with `observers`, and then call `finished`.

    Attributes:
        recipe: the user's, but for the effort, which may have been raised.
    """

    _named_passes, _passes_of_effort = PASSES, staticmethod(passes_of_effort)

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def placed(self, source: Graph) -> Graph:
        """With quantizers for the scheme that shapes alone call for."""
        self._source, goal = source, self.recipe.goal
        request = Request(self.recipe.planner, self.recipe.overrides)
        if goal.max_bytes is not None:
            request = within_size(request, goal.max_bytes, self._placed)
        graph = self._placed(request)
        if goal.chooses_scheme and (better := by_shapes(graph, request)) is not request:
            graph = self._placed(request := better)
        self._start(request)
        return graph

    def observers(self, graph: Graph) -> Observers:
        return next((work._calibration_observers(graph) for work in (*self._passes, *self._requested)), {})

    def finished(self, graph: Graph, sample: Sample) -> Refined:
        graph, errors = self._improved(graph, sample)
        if (max_bytes := self.recipe.goal.max_bytes) is not None:
            check_size(graph, max_bytes)
        graph._sample = [tensor.to("cpu", copy=True) for tensor in next(pieces(graph, sample.typical[0], 2)).inputs]
        graph._extremes = [batch.to(torch.device("cpu")).inputs for batch in sample.extremes]
        return graph, errors

    def _improved(self, graph: Graph, sample: Sample) -> Refined:
        notes = list(graph._notes)

        def restart(request: Request) -> Refined:
            fresh = self._placed(request)
            self._start(request)
            recalibrate(fresh, sample.batches, self.recipe.ranges or "minmax", keeps_unreached=False)
            if observers := self.observers(fresh):
                Executor(fresh).observe(sample.batches, observers)
            fresh._notes = list(dict.fromkeys([*notes, *fresh._notes]))
            return fresh, self._refined(fresh, sample)

        errors = self._refined(graph, sample)
        # A user who names passes has asked for just those.
        is_plain = not (self._passes or self._requested or has_few_bits(graph, self._request))
        if is_plain and (worst := worst_of(errors)).is_far:
            notes.append(f"effort='fast' gave only {worst.worst_db:.1f} dB, so 'balanced' was used.")
            graph._notes, self.recipe = list(notes), dataclasses.replace(self.recipe, effort="balanced")
            self._start(self._request)
            errors = self._refined(graph, sample)
        if self.recipe.effort == "fast" and not self.recipe.goal.is_budget:
            return graph, errors
        return allocate(graph, errors, sample, self._request, self.recipe.goal, restart)

    def _placed(self, request: Request) -> Graph:
        graph, planner = self._source._fork(), request.planner
        overridden = {op: request.schemes[name] for name, op in graph.operations.items() if name in request.schemes}
        overridden |= resolve_overrides(graph, request.overrides, planner.backend)
        reasons = {name: reason for name, reason in request.reasons.items() if name in graph.operations}
        planner.place(graph, planner.rewrite(graph, overridden), reasons)
        return graph

    def _start(self, request: Request) -> None:
        """With fresh passes, since a pass remembers what it has observed."""
        recipe = self.recipe
        self._request, self._requested = request, requested_passes(recipe.passes, self._named_passes)
        self._passes = self._passes_of_effort(
            recipe.effort, recipe.ranges, recipe.steps, request, recipe.goal.max_bytes
        )

    def _refined(self, graph: Graph, sample: Sample) -> list[OutputError]:
        return refine(graph, sample, self._passes, self._requested, headroom=self.recipe.goal.headroom)


class TrainingJob(Job):
    """For `prepare_qat`. Training is the remedy for error, so it keeps the scheme unless there is a budget."""

    _named_passes, _passes_of_effort = TRAINABLE_PASSES, staticmethod(trainable_passes_of_effort)

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(dataclasses.replace(recipe, scheme=recipe.scheme or name_of(recipe.planner.scheme)))
        self._backend = recipe.planner.backend

    def placed(self, source: Graph) -> Graph:
        backend = accepting_backend(source, self.recipe.planner, self.recipe.overrides)
        self.recipe = dataclasses.replace(self.recipe, target=backend)
        return super().placed(source)

    def _improved(self, graph: Graph, sample: Sample) -> Refined:
        errors = self._refined(graph, sample)
        if self.recipe.goal.is_budget:
            graph, errors = allocate(graph, errors, sample, self._request, self.recipe.goal, None)
        if self._passes or self._requested:
            complete_smoothing(graph)
        graph._adopt(self._backend._plan_for(graph))
        return graph, errors

    def _placed(self, request: Request) -> Graph:
        """What rewrites can reach the user's code, capture has applied."""
        graph, planner = self._source._fork(), request.planner
        place_or_refuse(graph, planner, resolve_overrides(graph, request.overrides, planner.backend))
        return graph
