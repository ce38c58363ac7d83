"""The order of upgrades, against trying every set."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fxq.planning.ranking import Term, ranked

ITEMS = range(6)
AMOUNTS = st.integers(0, 20).map(float)
TERMS = st.builds(Term, st.frozensets(st.sampled_from(ITEMS), min_size=1, max_size=3), AMOUNTS, AMOUNTS, AMOUNTS)


def cost_and_gain(costs, terms, taken):
    whole = [term for term in terms if term.items <= taken]
    fees = sum(term.fee for term in terms if term.items & taken)
    return sum(costs[item] for item in taken) + fees - sum(t.refund for t in whole), sum(t.gain for t in whole)


@settings(max_examples=40)
@given(st.lists(st.integers(-5, 20), min_size=6, max_size=6), st.lists(TERMS, max_size=8))
def test_at_any_price_of_gain_some_leading_steps_are_the_best_set(amounts, terms):
    costs = dict(enumerate(map(float, amounts)))
    steps = list(ranked(costs, terms))
    assert sorted(item for step in steps for item in step.items) == list(ITEMS)
    prefixes = [{item for step in steps[:count] for item in step.items} for count in range(len(steps) + 1)]
    for count, taken in enumerate(prefixes):
        totals = sum(step.cost for step in steps[:count]), sum(step.gain for step in steps[:count])
        assert totals == pytest.approx(cost_and_gain(costs, terms, taken))
    every = [set(some) for count in range(7) for some in itertools.combinations(ITEMS, count)]
    for price in (0, 0.1, 0.7, 2, 30):
        ours, best = (
            min(cost - price * gain for cost, gain in (cost_and_gain(costs, terms, taken) for taken in sets))
            for sets in (prefixes, every)
        )
        assert ours == pytest.approx(best, abs=1e-6)
