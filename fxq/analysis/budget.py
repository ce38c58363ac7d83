"""Meeting an accuracy budget by raising the precision of the cheapest layers.

The noises of quantizers roughly add up at the output. So each is measured alone, the layers are ordered by the noise
that raising them removes for its cost, and real measurements then find how many of them it takes.
"""

import bisect
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from fxq._support.distributed import gathered
from fxq.analysis.sensitivity import errors_alone
from fxq.calibration.reservoir import Sample
from fxq.calibration.tails import Tails
from fxq.errors import FxqError
from fxq.execution.figures import OutputError, worst_of
from fxq.execution.reference import Reference
from fxq.execution.sample import leading
from fxq.ir.graph import Graph
from fxq.ir.layers import all_layers
from fxq.passes.bias_correction import BiasCorrection
from fxq.passes.protocol import Samples, run_pass
from fxq.passes.raising import Raised, Raiser, cheapest_first
from fxq.passes.trials import fitted, split
from fxq.planning.backend import Backend
from fxq.planning.overrides import Overrides
from fxq.planning.ownership import activation_quantizers_by_move, quantized_layers, quantizers_by_move
from fxq.planning.planner import Planner
from fxq.planning.schemes import Scheme, name_of
from fxq.planning.work import products

_RANKING_SAMPLES = 8
_CORRECTING_SAMPLES = 32


@dataclass(frozen=True)
class Budget:
    min_sqnr: float | None
    metric: Callable[[nn.Module], float] | None
    max_drop: float | None
    headroom: bool  # whether new ranges may be widened for fresh data


@dataclass(frozen=True)
class _Outcome:
    errors: list[OutputError]
    drop: float

    @property
    def sqnr(self) -> float:
        return min(error.worst_db for error in self.errors)

    def meets(self, budget: Budget) -> bool:
        return (budget.min_sqnr is None or self.sqnr >= budget.min_sqnr) and self.drop <= (budget.max_drop or 0)

    def describe(self, budget: Budget) -> str:
        return f"{self.sqnr:.1f} dB" + (f" and a drop of {self.drop:.4g}" if budget.metric else "")


def meet_budget(
    graph: Graph,
    sample: Sample,
    budget: Budget,
    planner: Planner,
    overrides: Overrides | None,
) -> list[OutputError]:
    """Change a refined graph in place, and return its errors. Layers that the user overrode stay as they are."""
    search = _Search(graph, sample, budget, planner, overrides)
    raised: Raised = {}
    start = best = search.measure(graph)
    for level in [] if start.meets(budget) else _levels(planner.backend, planner.scheme):
        raised, best = search.climb(raised, level)
        if best.meets(budget):
            break
    if not best.meets(budget):
        reached = (
            f"with {_count(raised)} raised, the best was {best.describe(budget)}, from {start.describe(budget)}"
            if raised
            else f"the model has {start.describe(budget)}, and no layer can be raised"
        )
        raise FxqError(
            f"The budget cannot be met: {reached}. The worst is {worst_of(best.errors)}. Loosen the budget, name the "
            f"outputs that count, {'drop the overrides, ' * bool(overrides)}or train with prepare_qat."
        )
    note = _note(graph, raised, start.describe(budget), best.describe(budget))
    graph._become(search.rebuilt(raised))
    graph._notes.append(note)
    return best.errors


class _Search:
    def __init__(
        self, graph: Graph, sample: Sample, budget: Budget, planner: Planner, overrides: Overrides | None
    ) -> None:
        self.budget, self._raiser = budget, Raiser(graph, planner, overrides, sample.feeds)
        self._sample, held_out = split(graph, sample)
        self._reference, self._fitted = Reference(graph, self._sample.survey(held_out)), fitted(self._sample, held_out)
        self._tails, self._float_score = Tails(graph, self._sample), self._score(self._raiser.in_float)

    def measure(self, graph: Graph) -> _Outcome:
        return _Outcome(self._tails.errors(graph, self._reference), self._float_score - self._score(graph))

    def climb(self, raised: Raised, level: Scheme | None) -> tuple[Raised, _Outcome]:
        """The fewest further layers at `level` that meet the budget, or else all."""
        current = self.rebuilt(raised)
        layers = quantized_layers(current)
        weight_bits = min(own.weight_quantizer.format.bits for group in layers.values() for own in group)  # type: ignore[union-attr]
        keeps_weights = level and level.activations and level.weights.bits <= weight_bits
        groups = (activation_quantizers_by_move if keeps_weights else quantizers_by_move)(current)
        acting = {move: group for move, group in groups.items() if group}
        alone = errors_alone(current, self._sample.survey(_RANKING_SAMPLES), acting)
        noise = dict.fromkeys(groups, 0.0) | {move: 10 ** (-error.sqnr / 10) for move, error in alone.items()}
        # With every layer float, nothing would be quantized.
        moves = (move for move in cheapest_first(current, noise, self._raiser.held) if level or len(move) < len(layers))
        choices = [{**raised, **{op.name: level for op in sorted(move)}} for move in moves]
        if not choices:
            return raised, self.measure(current)
        outcome = functools.cache(lambda index: self.measure(self.rebuilt(choices[index])))
        # Measurements are not quite monotonic, so the search starts from few layers and doubles them.
        sizes = (2**power - 1 for power in range(len(choices).bit_length()))
        enough = next((index for index in sizes if outcome(index).meets(self.budget)), len(choices) - 1)
        index = bisect.bisect_left(range(enough), True, enough // 2, key=lambda own: outcome(own).meets(self.budget))
        return choices[index], outcome(index)

    def rebuilt(self, raised: Raised) -> Graph:
        graph = self._raiser.raised(raised, "to meet the budget")
        if raised and self.budget.headroom:
            self._tails.make_headroom(graph, self._reference, self._tails.errors(graph, self._reference))
        if not (
            raised
            and self._fitted
            and any(own.bias_quantizer.correction.any() for own in all_layers(graph) if own.bias_quantizer)
        ):
            return graph
        # Later biases still make up for the errors of the layers that were raised.
        run_pass(BiasCorrection(), corrected := graph._fork(), Samples(leading(self._fitted, _CORRECTING_SAMPLES)))
        return max((graph, corrected), key=lambda own: self._reference.measure(own).sqnr)

    def _score(self, graph: Graph) -> float:
        if self.budget.metric is None:
            return 0.0
        scores = gathered(float(self.budget.metric(graph)))
        if not all(map(math.isfinite, scores)):
            raise FxqError(f"The metric returned {scores[0]}. Make it return a finite score, where higher is better.")
        return sum(scores) / len(scores)


def _levels(backend: Backend, scheme: Scheme) -> list[Scheme | None]:
    """The wider schemes that still run on the target's kernels, and then float if it has that."""
    names = ("w8a8", "w8a16", "w16a16") if scheme.activations and not scheme.dynamic else ("w8",)
    offered = [backend._scheme(name) for name in names if name in (backend._scheme_names() or names)]
    wider = [own for own in offered if _width(scheme) < _width(own) and _width(own)[0] <= backend._most_bits]
    return [*wider, None] if backend._has_float else [*wider]


def _width(scheme: Scheme) -> tuple[int, int]:
    bits = [format.bits for format in (scheme.weights, scheme.activations) if format]
    return max(bits), sum(bits)


def _count(raised: Raised) -> str:
    return f"{len(raised)} layer{'s' * (len(raised) != 1)}"


def _note(graph: Graph, raised: Raised, before: str, after: str) -> str:
    if not raised:
        return f"The budget is met as it is, with {after}."
    layers = all_layers(graph)
    chosen = [layer for layer in layers if layer.op.name in raised]
    names = ", ".join(
        dict.fromkeys(
            f"{layer.name} to {name_of(own) if (own := raised[layer.op.name]) else 'float'}" for layer in chosen
        )
    )
    work = sum(map(products, chosen)) / max(1, sum(map(products, layers)))
    added = sum(
        math.prod(layer.weight.shape)
        * ((own.weights.bits if (own := raised[layer.op.name]) else 32) - quantizer.format.bits)
        for layer in chosen
        if (quantizer := layer.weight_quantizer)
    )
    return (
        f"Raising {_count(raised)} met the budget, from {before} to {after}. That touches {work:.0%} of the "
        f"products, and adds {added / 8e6:.2f} MB: {names}."
    )
