"""Meeting an accuracy budget by raising the precision of the cheapest layers.

The noises of quantizers roughly add up at the output. So each is measured alone, the layers are ordered by the noise
that raising them removes for its cost, and real measurements then find how many of them it takes.
"""

import bisect
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import nn

from fxq._support.distributed import gathered
from fxq.analysis.sensitivity import (
    errors_alone,
    input_sites,
    nearest_writer,
    quantized_layers,
    readers_of,
    stored_quantizers,
)
from fxq.calibration.calibrator import make_room_for_biases, recalibrate
from fxq.errors import FxqError
from fxq.execution.feeds import Feed
from fxq.execution.figures import OutputError, worst_of
from fxq.execution.reference import Reference
from fxq.execution.sample import leading
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.ir.views import Operation
from fxq.numerics.quantizers import BiasQuantizer, GridQuantizer, WeightQuantizer
from fxq.passes.trials import split
from fxq.quant.overrides import Overrides, resolve_overrides
from fxq.quant.placement import Placement, without_quantizers
from fxq.targets.schemes import Scheme, name_of
from fxq.targets.target import Target

_RANKING_SAMPLES = 8
# Moving a value in and out of a float layer costs about as much time as this many products.
_PRODUCTS_PER_VALUE = 24

Raised = Mapping[str, Scheme | None]  # by the name of the operation; None stands for float


@dataclass(frozen=True)
class Budget:
    min_sqnr: float | None
    metric: Callable[[nn.Module], float] | None
    max_drop: float | None


@dataclass(frozen=True)
class _Outcome:
    errors: list[OutputError]
    drop: float

    @property
    def sqnr(self) -> float:
        return min(error.worst_db for error in self.errors)

    def meets(self, budget: Budget) -> bool:
        return self.sqnr >= (budget.min_sqnr or -math.inf) and self.drop <= (budget.max_drop or 0)

    def describe(self, budget: Budget) -> str:
        return f"{self.sqnr:.1f} dB" + (f" and a drop of {self.drop:.4g}" if budget.metric else "")


def meet_budget(
    graph: Graph,
    sample: list[Feed],
    budget: Budget,
    placement: Placement,
    overrides: Overrides | None,
) -> list[OutputError]:
    """Change a refined graph in place, and return its errors. Layers that the user overrode stay as they are."""
    search = _Search(graph, sample, budget, placement, overrides)
    raised: Raised = {}
    start = best = search.measure(graph)
    for level in [] if start.meets(budget) else _levels(placement.target, placement.scheme):
        raised, best = search.climb(raised, level)
        if best.meets(budget):
            break
    if not best.meets(budget):
        raise FxqError(
            f"The budget cannot be met: with {_count(raised)} raised, the best was {best.describe(budget)}, from "
            f"{start.describe(budget)}. The worst is {worst_of(best.errors)}. Loosen the budget, name the outputs that "
            "count, drop overrides that hold layers down, or train with prepare_qat."
        )
    note = _note(graph, raised, start.describe(budget), best.describe(budget))
    graph._become(search.rebuilt(raised))
    graph._notes.append(note)
    return best.errors


class _Search:
    def __init__(
        self,
        graph: Graph,
        sample: list[Feed],
        budget: Budget,
        placement: Placement,
        overrides: Overrides | None,
    ) -> None:
        self.graph, self.sample, self.budget, self._placement = graph, sample, budget, placement
        self._held_out = split(graph, sample)[0]
        self._reference, self._float = Reference(graph, self._held_out), without_quantizers(graph)
        overridden = resolve_overrides(self._float, overrides, placement.target)
        self._why = {name: str(choice.reason) for name, choice in (graph.plan or {}).items() if choice._is_decided}
        self._overridden = {op.name: own for op, own in overridden.items()} | dict.fromkeys(self._why)
        self._float_score = self._score(self._float)

    def measure(self, graph: Graph) -> _Outcome:
        return _Outcome(self._reference.measure(graph).errors(), self._float_score - self._score(graph))

    def climb(self, raised: Raised, level: Scheme | None) -> tuple[Raised, _Outcome]:
        """The fewest further layers at `level` that meet the budget, or else all."""
        current = self.rebuilt(raised)
        order = _cheapest_first(current, leading(self._held_out, _RANKING_SAMPLES), set(self._overridden))
        quantized = {op.name for op in quantized_layers(current)}
        # With every layer float, nothing would be quantized.
        choices = [{**raised, **dict.fromkeys(names, level)} for names in order if level or not quantized <= set(names)]
        if not choices:
            return raised, self.measure(current)
        outcome = functools.cache(lambda index: self.measure(self.rebuilt(choices[index])))
        index = bisect.bisect_left(range(len(choices) - 1), True, key=lambda index: outcome(index).meets(self.budget))
        return choices[index], outcome(index)

    def rebuilt(self, raised: Raised) -> Graph:
        """Placed afresh. What refinement found is kept for each quantizer that stays."""
        if not raised:
            return self.graph
        graph = self._float._fork()
        chosen = {graph.operations[name]: scheme for name, scheme in {**self._overridden, **raised}.items()}
        self._placement.apply(graph, chosen, self._why | dict.fromkeys(raised, "to meet the budget"))
        old, new = _by_role(self.graph), _by_role(graph)
        if any(role not in old and isinstance(quantizer, GridQuantizer) for role, quantizer in new.items()):
            recalibrate(graph, self.sample, keeps_unreached=self._placement.for_training)
        for role in new.keys() & old.keys():
            new[role].load_state_dict(old[role].state_dict(), assign=True)
            if isinstance(weight := new[role], WeightQuantizer):
                weight.paired = bool(old[role].paired)
        make_room_for_biases(all_layers(graph))
        return graph

    def _score(self, graph: Graph) -> float:
        if self.budget.metric is None:
            return 0.0
        scores = gathered(float(self.budget.metric(graph)))
        if not all(map(math.isfinite, scores)):
            raise FxqError(f"The metric returned {scores[0]}. Make it return a finite score, where higher is better.")
        return sum(scores) / len(scores)


def _levels(target: Target, scheme: Scheme) -> list[Scheme | None]:
    """The wider schemes that still run on the target's kernels, and then float."""
    names = ("w8a8", "w8a16", "w16a16") if scheme.activations and not scheme.dynamic else ("w8",)
    offered = [target._scheme(name) for name in names if target.schemes is None or name in target.schemes]
    return [*(own for own in offered if _width(scheme) < _width(own) and _width(own)[0] <= target.kernel_bits), None]


def _width(scheme: Scheme) -> tuple[int, int]:
    bits = [format.bits for format in (scheme.weights, scheme.activations) if format]
    return max(bits), sum(bits)


def _by_role(graph: Graph) -> dict[tuple[object, ...], nn.Module]:
    """Each quantizer under a key that another placement gives it again only if its state still applies."""
    found: dict[tuple[object, ...], nn.Module] = {}
    for site in input_sites(graph):
        found[site.inputs[0].name, site.quantizer.format] = site.quantizer  # type: ignore[union-attr,assignment]
    for layer in all_layers(graph):
        if weight := layer.weight_quantizer:
            found[role := (layer.op.name, layer.weight_port, weight.format)] = weight
            if isinstance(bias := layer.bias_quantizer, BiasQuantizer):
                found[*role, "bias"] = bias
    return found


def _cheapest_first(graph: Graph, feeds: list[Feed], held: set[str]) -> list[list[str]]:
    """Ever larger sets of layers. A quantizer goes only once every layer that needs it is raised."""
    graph._adopt(graph.plan)
    layers = quantized_layers(graph)
    groups: dict[frozenset[Operation], set[nn.Module]] = {
        frozenset([op]): stored_quantizers(own) for op, own in layers.items()
    }
    for site in input_sites(graph):
        needers, writer = set(readers_of(site, layers)), nearest_writer(site, layers)
        ends_kernel = writer and writer._choice.requantizes and site.parents[0].name in writer._choice.operations
        if writer and (not needers or ends_kernel):
            needers.add(writer)
        groups.setdefault(frozenset(needers), set()).add(site.quantizer)  # type: ignore[arg-type]
    usable = {ops: group for ops, group in groups.items() if ops and held.isdisjoint(op.name for op in ops)}
    noise = {ops: 10 ** (-error.sqnr / 10) for ops, error in errors_alone(graph, feeds, usable).items()}
    costs = {op: sum(map(_cost, own)) for op, own in layers.items()}
    raised: frozenset[Operation] = frozenset()
    order = []

    def worth(move: frozenset[Operation]) -> float:
        after = raised | move
        return sum(own for ops, own in noise.items() if ops <= after) / sum(costs[op] for op in move - raised)

    while noise:
        raised |= max(noise, key=worth)
        noise = {ops: own for ops, own in noise.items() if not ops <= raised}
        order.append([op.name for op in layers if op in raised])
    return order


def _products(layer: Layer) -> int:
    if layer.kind == "embedding":
        return 0
    weights = math.prod(layer.weight.shape)
    return math.prod(size or 1 for size in layer.op.output.shape) * weights // layer.weight.shape[layer.weight_axis]


def _cost(layer: Layer) -> int:
    """Of time, for the example batch, and of reading the weights."""
    values = sum(math.prod(size or 1 for size in v.shape) for v in (layer.input, layer.op.output, layer.weight))
    return _products(layer) + _PRODUCTS_PER_VALUE * values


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
    work = sum(map(_products, chosen)) / max(1, sum(map(_products, layers)))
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
