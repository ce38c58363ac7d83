"""Ordering items by gain for cost, where some gains and costs belong to sets of items.

Taking the best item again and again would miss sets that pay only as a whole, such as a block that leaves the integer
kernels at the price of two conversions. But for a given price of gain, the best set is a minimum cut (Picard, 1976),
and those sets grow with the price. So a few cuts give the whole order (Fujishige, 1980).
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import networkx as nx  # type: ignore[import-untyped]

Item = TypeVar("Item", bound=Hashable)
_RESOLUTION = 1 << 40  # flows are whole numbers, so that no rounding decides a cut


@dataclass(frozen=True)
class Term(Generic[Item]):
    """What it means to take some `items`. No figure is negative.

    Attributes:
        fee: the cost of taking any of them.
        refund: the cost that taking all of them saves.
        gain: what taking all of them wins.
    """

    items: frozenset[Item]
    fee: float = 0.0
    refund: float = 0.0
    gain: float = 0.0


@dataclass(frozen=True)
class Step(Generic[Item]):
    """Some items, with their cost and gain once those of all earlier steps are taken."""

    items: Sequence[Item]
    cost: float
    gain: float


def ranked(costs: Mapping[Item, float], terms: Sequence[Term[Item]]) -> Iterator[Step[Item]]:
    """All items, each in one step. The first steps may have a negative cost; after those, gain for cost only falls."""
    free = _best_set(costs, terms, price=0.0)
    if free:
        yield _step(*_within(costs, terms, free))
    waiting = [_beyond(costs, terms, free)]
    while waiting:
        costs, terms = waiting.pop()
        step = _step(costs, terms)
        best = _best_set(costs, terms, step.cost / step.gain) if step.gain and len(costs) > 1 else set()
        if 0 < len(best) < len(costs):
            waiting += [_beyond(costs, terms, best), _within(costs, terms, best)]
        elif costs:
            yield step


def _step(costs: Mapping[Item, float], terms: Sequence[Term[Item]]) -> Step[Item]:
    cost = sum(costs.values()) + sum(term.fee - term.refund for term in terms)
    return Step(list(costs), cost, sum(term.gain for term in terms))


def _within(
    costs: Mapping[Item, float], terms: Sequence[Term[Item]], chosen: set[Item]
) -> tuple[dict[Item, float], list[Term[Item]]]:
    """The problem of the `chosen` items, while no other is taken."""
    inside = (term if term.items <= chosen else Term(term.items & chosen, term.fee) for term in terms)
    return {item: cost for item, cost in costs.items() if item in chosen}, [term for term in inside if term.items]


def _beyond(
    costs: Mapping[Item, float], terms: Sequence[Term[Item]], taken: set[Item]
) -> tuple[dict[Item, float], list[Term[Item]]]:
    """The problem of the other items, once those are `taken`."""
    left = (
        term if term.items.isdisjoint(taken) else replace(term, items=term.items - taken, fee=0.0) for term in terms
    )
    return {item: cost for item, cost in costs.items() if item not in taken}, [term for term in left if term.items]


def _best_set(costs: Mapping[Item, float], terms: Sequence[Term[Item]], price: float) -> set[Item]:
    """The smallest of those whose gain, at that price, exceeds their cost the most."""
    profits: dict[Hashable, float] = {index: -cost for index, cost in enumerate(costs.values())}
    network, indexes = nx.DiGraph(), {item: index for index, item in enumerate(costs)}
    for number, term in enumerate(terms):
        profits |= {("all", number): term.refund + price * term.gain, ("any", number): -term.fee}
        for index in map(indexes.__getitem__, term.items):  # an edge without a capacity is never cut
            network.add_edges_from([(index, ("all", number)), (("any", number), index)])
    unit = sum(map(abs, profits.values())) / _RESOLUTION or 1.0
    network.add_nodes_from(["left", "taken", *profits])
    for node, profit in profits.items():
        network.add_edge(*((node, "taken") if profit > 0 else ("left", node)), capacity=round(abs(profit) / unit))
    _, (_, taken) = nx.minimum_cut(network, "left", "taken")
    return {item for item, index in indexes.items() if index in taken}
