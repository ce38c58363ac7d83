"""The one way to choose precision: order all upgrades by gain for cost, and take as many as the goal needs.

Predictions give the order, and measurements on held-out samples tell where to stop. So a stricter goal takes all that
a looser one does.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from fxq._support.distributed import gathered
from fxq.calibration.reservoir import Sample
from fxq.calibration.tails import Tails
from fxq.errors import FxqError
from fxq.execution.figures import OutputError, worst_of
from fxq.execution.gains import predicted_noise
from fxq.execution.meter import decibels
from fxq.execution.reference import Reference
from fxq.execution.sample import leading
from fxq.ir.graph import Graph
from fxq.ir.layers import all_layers
from fxq.passes.bias_correction import BiasCorrection
from fxq.passes.protocol import Samples, is_narrow, run_pass
from fxq.passes.replanning import FOR_ACCURACY, FOR_SPEED, Replanner, Request
from fxq.passes.trials import fitted, judging, split
from fxq.planning.costs import is_added, latency, telling_shares
from fxq.planning.schemes import widths
from fxq.planning.sizes import float_bytes, planned_bytes
from fxq.planning.upgrades import Noise, Upgrade, activation_upgrades, offers, upgrades, within
from fxq.planning.work import rows_of_a_sample

FLOOR_DB, AMPLE_DB = 20.0, 25.0
_MARGIN_DB = 1.0  # a search stops at the first figure that is high enough, which is often a lucky one
# Shares of float's latency. Costs are off by about 15%, so integer activations must promise more than that.
_CLEARLY_FASTER, _FASTER = 0.7, 0.85
_LITTLE, _TELLING = 0.03, 0.1  # changes of the latency: one that hardly counts, and one that is surely real
_LEAST_GAIN_DB = 0.5
_MOST_GROWTH, _FEW_BYTES = 1 / 8, 1 << 16  # that the default may add: of the float model's size, or at least these
_CORRECTING_SAMPLES = 32

Restart = Callable[[Request], tuple[Graph, list[OutputError]]]  # quantizes the float model afresh


@dataclass(frozen=True)
class Goal:
    """What the user has asked for.

    Attributes:
        max_bytes: the most that the file may have.
        chooses_scheme: whether they have left the scheme to fxq, which then goes by speed too.
        headroom: whether new ranges may be widened for fresh data.
    """

    min_sqnr: float | None = None
    metric: Callable[[nn.Module], float] | None = None
    max_drop: float | None = None
    max_bytes: float | None = None
    chooses_scheme: bool = False
    headroom: bool = True

    @property
    def is_budget(self) -> bool:
        return self.min_sqnr is not None or self.metric is not None


def by_shapes(graph: Graph, request: Request) -> Request:
    """Without integer activations where they are slower, before a head, or everywhere if they hardly pay."""
    if not (shares := _shares(graph)):
        return request
    replanner, now = Replanner(graph, request), latency(graph)
    found = list(activation_upgrades(graph, _noise_of_heads(graph), replanner.held, shares[0], for_speed=True))
    savings = [upgrade for upgrade in found if upgrade.time < 0]
    if (saved := -sum(upgrade.time for upgrade in savings)) > _TELLING * now:
        request, now = replanner.extended(savings, FOR_SPEED), now - saved
    if now > _FASTER:
        return _weights_alone(request)
    return _with_float_heads(graph, request, [upgrade for upgrade in found if upgrade.noise], _LITTLE * now)


def allocate(
    graph: Graph, errors: list[OutputError], sample: Sample, request: Request, goal: Goal, restart: Restart | None
) -> tuple[Graph, list[OutputError]]:
    """From a refined graph and its errors, one that meets the goal.

    Raises:
        FxqError: if a budget cannot be met.
    """
    search = _Search(graph, errors, sample, request, goal)
    count = search.count()
    if restart and search.is_for_speed and search.outcome(count).latency > _FASTER:
        return allocate(*restart(request := _weights_alone(request)), sample, request, goal, None)
    # What a rewrite split up to stay on integers is slower in float than the whole was.
    if restart and count and search.strands_helpers(count):
        taken = search.upgrades[:count]
        graph, errors = restart(request := search.replanner.extended(taken, FOR_ACCURACY))
        graph._notes += search.replanner.notes(taken)
        return allocate(graph, errors, sample, request, goal, None)
    return search.finished(count)


def has_few_bits(graph: Graph, request: Request) -> bool:
    """Whether the user has asked for fewer than 8 bits, and so for the error."""
    return min(widths(request.planner.scheme)) < 8 or is_narrow(graph.modules())


@dataclass(frozen=True)
class _Outcome:
    graph: Graph
    errors: list[OutputError]
    drop: float = 0.0
    latency: float = 0.0

    @property
    def sqnr(self) -> float:
        return min(error.worst_db for error in self.errors)


class _Search:
    """Over the prefixes of one list of upgrades, each known by its length."""

    def __init__(self, graph: Graph, errors: list[OutputError], sample: Sample, request: Request, goal: Goal) -> None:
        self._graph, self._errors, self._request, self._goal = graph, errors, request, goal
        self._sample, self._held_out = split(graph, sample)
        has_activations = request.planner.scheme.activations is not None
        minds_speed = goal.chooses_scheme and bool(_shares(graph))
        self.is_for_speed = minds_speed and has_activations
        self._is_slow = minds_speed and not has_activations and latency(graph) > 1 + _TELLING
        self._floor = AMPLE_DB if goal.chooses_scheme and not has_activations else FLOOR_DB
        self.outcome = functools.cache(self._measured)

    def count(self) -> int:
        """How many upgrades to take."""
        if self._goal.is_budget:
            return self._meeting_budget()
        if has_few_bits(self._graph, self._request):
            return 0
        count = self._reaching(self._floor, self._saving_count() or self._cheap_count())
        return self._reaching(AMPLE_DB, count) if _CLEARLY_FASTER < self.outcome(count).latency <= _FASTER else count

    def finished(self, count: int) -> tuple[Graph, list[OutputError]]:
        """Later biases may still make up for the errors of the layers that were raised, so they are corrected again."""
        best, batches = self.outcome(count), leading(fitted(self._sample, self._held_out), _CORRECTING_SAMPLES)
        biases = (layer.bias_quantizer for layer in all_layers(best.graph))
        if count and batches and not self._goal.metric and any(bias.correction.any() for bias in biases if bias):
            run_pass(BiasCorrection(), corrected := best.graph._fork(), Samples(batches))
            tails, reference = self._judges
            best = max(best, _Outcome(corrected, tails.errors(corrected, reference)), key=lambda outcome: outcome.sqnr)
        if count:
            notes = self.replanner.notes(self.upgrades[:count])
            best.graph._notes += [*notes, f"Before any layer was raised: {self._describe(0)}"]
        return best.graph, best.errors

    def strands_helpers(self, count: int) -> bool:
        """Those that stand for a scale and shift of the model's own do not count. In float they take no longer."""
        raised = (self._graph.operations[name] for name in self.replanner.assignment(self.upgrades[:count]))
        return any(op._is_helper and is_added(op) for op in raised)

    @functools.cached_property
    def replanner(self) -> Replanner:
        return Replanner(self._graph, self._request)

    @functools.cached_property
    def upgrades(self) -> list[Upgrade]:
        """Those that the size allows."""
        graph, goal, share = self._graph, self._goal, next(iter(_shares(self._graph)), 1.0)
        room = math.inf if goal.is_budget else max(_MOST_GROWTH * float_bytes(graph), _FEW_BYTES)
        room = room if goal.max_bytes is None else goal.max_bytes - planned_bytes(graph)
        ranked = upgrades(graph, self._noise, self.replanner.held, share, for_speed=self.is_for_speed or self._is_slow)
        return self.replanner.runnable(within(room, ranked))

    def _meeting_budget(self) -> int:
        goal = self._goal

        def meets(outcome: _Outcome) -> bool:
            return (goal.min_sqnr is None or outcome.sqnr >= goal.min_sqnr) and outcome.drop <= (goal.max_drop or 0)

        if (count := self._fewest(meets, self._saving_count(), goal.min_sqnr)) is not None:
            return count
        most = len(self.upgrades)
        reached = f"the best was {self._describe(most)}, from" if most else "no layer can be raised from"
        limits = "drop the overrides, " * bool(self._request.overrides) + "allow a larger size, " * (
            goal.max_bytes is not None
        )
        raise FxqError(
            f"The budget cannot be met: {reached} {self._describe(0)}. The worst is "
            f"{worst_of(self.outcome(most).errors)}. Loosen the budget, name the outputs that count, {limits}or win "
            "the accuracy back by training."
        )

    def _reaching(self, floor: float, start: int) -> int:
        """Where the floor is out of reach, as many as clearly help."""

        def above(level: float) -> Callable[[_Outcome], bool]:
            return lambda outcome: outcome.sqnr >= level and not any(error.is_far for error in outcome.errors)

        if above(floor + _MARGIN_DB * bool(start))(self.outcome(start)):
            return start
        if (count := self._fewest(above(floor + _MARGIN_DB), start, floor + _MARGIN_DB)) is not None:
            return count
        level = min(floor, self.outcome(len(self.upgrades)).sqnr - _MARGIN_DB)
        return self._fewest(lambda outcome: outcome.sqnr >= level, start, level) or start

    def _saving_count(self) -> int:
        """Where weights alone are slower than float: the upgrades that save more time than they add size."""
        whole = float_bytes(self._graph)
        return sum(upgrade.time + upgrade.size / whole < 0 for upgrade in self.upgrades) if self._is_slow else 0

    def _cheap_count(self) -> int:
        """The upgrades toward an ample figure that cost little speed."""
        if not self.is_for_speed or (start := self.outcome(0)).sqnr >= AMPLE_DB - _LEAST_GAIN_DB:
            return 0
        whole = float_bytes(self._graph)
        costs = itertools.accumulate(max(0.0, upgrade.time) + upgrade.size / whole for upgrade in self.upgrades)
        affordable = sum(cost <= _LITTLE * start.latency for cost in costs)
        count = min(affordable, self._predicted_count(AMPLE_DB + _MARGIN_DB, 0))
        if decibels(self._left[count] / (self._left[0] or 1.0)) < _LEAST_GAIN_DB:
            return 0
        return count if self.outcome(count).sqnr >= start.sqnr + _LEAST_GAIN_DB else 0

    def _fewest(self, meets: Callable[[_Outcome], bool], start: int, sqnr: float | None) -> int | None:
        """A bisection that cuts where the predicted noise points. None if all upgrades together fall short."""
        if meets(self.outcome(start)):
            return start
        low, high = start, len(self.upgrades) + 1
        while high - low > 1:
            aim = self.outcome(low).sqnr + 3 if sqnr is None else sqnr
            least = math.ceil((high - low) / 16)
            count = min(max(self._predicted_count(aim, low, high), low + least), high - max(least, (high - low) // 4))
            low, high = (low, count) if meets(self.outcome(count)) else (count, high)
        return high if high <= len(self.upgrades) else None

    def _predicted_count(self, sqnr: float, low: int, high: int | None = None) -> int:
        """For that figure, from one that was measured below it and, if there is one, another above.

        It is the fewer of the two answers, since predictions understate what an upgrade removes.
        """
        known = [count for count in (low, high) if count is not None and count <= len(self.upgrades)]
        allowed = max(self._left[count] * 10 ** ((self.outcome(count).sqnr - sqnr) / 10) for count in known)
        return next((count for count, left in enumerate(self._left) if left <= allowed), len(self.upgrades))

    @functools.cached_property
    def _noise(self) -> Mapping[nn.Module, float]:
        return predicted_noise(self._graph, self._sample.typical)

    @functools.cached_property
    def _left(self) -> list[float]:
        """The predicted noise after each number of upgrades."""
        removed = itertools.accumulate((upgrade.noise for upgrade in self.upgrades), initial=0.0)
        return [max(0.0, sum(self._noise.values()) - gone) for gone in removed]

    @functools.cached_property
    def _judges(self) -> tuple[Tails, Reference]:
        return Tails(self._graph, self._sample), Reference(self._graph, judging(self._sample, self._held_out))

    def _measured(self, count: int) -> _Outcome:
        graph, errors = self._graph, self._errors
        if count:
            graph = self.replanner.replanned(self.upgrades[:count], self._sample.batches)
            tails, reference = self._judges
            errors = tails.settle(graph, reference, headroom=self._goal.headroom)
        drop = self._float_score - self._score(graph) if self._goal.metric else 0.0
        return _Outcome(graph, errors, drop, latency(graph) if self.is_for_speed else 0.0)

    @functools.cached_property
    def _float_score(self) -> float:
        return self._score(self.replanner.in_float)

    def _score(self, graph: Graph) -> float:
        assert self._goal.metric is not None
        scores = gathered(float(self._goal.metric(graph)))
        if not all(map(math.isfinite, scores)):
            raise FxqError(f"The metric returned {scores[0]}. Make it return a finite score, where higher is better.")
        return sum(scores) / len(scores)

    def _describe(self, count: int) -> str:
        outcome = self.outcome(count)
        return f"{outcome.sqnr:.1f} dB" + (f" and a drop of {outcome.drop:.4g}" if self._goal.metric else "")


def _shares(graph: Graph) -> Sequence[float]:
    """The batch sizes at which speed counts, if there is a scheme to fall back on."""
    assert graph.plan is not None
    return telling_shares(graph) if offers(graph.plan.backend, "w8") and not graph._has_integer_outputs else ()


def _noise_of_heads(graph: Graph) -> Noise:
    """A guess. A head reads one row for each sample, so no later layer averages the errors of its input out."""
    heads = (layer for layer in all_layers(graph) if layer.kind == "linear" and rows_of_a_sample(layer) == 1)
    return dict.fromkeys(filter(None, (layer.input.quantizer for layer in heads)), 1.0)


def _with_float_heads(graph: Graph, request: Request, ranked: Sequence[Upgrade], most_time: float) -> Request:
    """As many as change the time so little, and not the size. None is packed, which would take a special operator."""
    ranked = [upgrade for upgrade in ranked if not upgrade.size]
    times = itertools.accumulate(abs(upgrade.time) for upgrade in ranked)
    if not (taken := ranked[: sum(time <= most_time for time in times)]):
        return request
    request = Replanner(graph, request).extended(taken, FOR_ACCURACY)
    reasons = {name: FOR_ACCURACY for upgrade in taken for name in upgrade.operations}
    return dataclasses.replace(request, reasons={**reasons, **request.reasons})


def _weights_alone(request: Request) -> Request:
    return Request(
        dataclasses.replace(request.planner, scheme=request.planner.backend._scheme("w8")), request.overrides
    )
