"""Making a graph hold on both sides of its model's branches on sizes, where one path serves for both.

Most such branches only skip work that changes nothing, such as padding by zero or a causal mask over one token. A trial
against the model tells those from the others, which stay conditions of the graph.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fxq.capture.branches import Place
from fxq.capture.trial import are_same_results, keeping_random_state, results_of
from fxq.errors import FxqError
from fxq.ir import conditions
from fxq.ir.graph import Graph

Sizes = dict[str, int]

_MOST_TRACES = 4
_NEAR, _STEPS = 300, 64  # sizes are tried one by one this near to 1 and to the example, and else in steps
_HUGE = 720720 << 10  # a multiple of every usual block


@dataclass(frozen=True)
class Path:
    """One trace. Its graph has only the tracer's conditions; `branches` has those of the model's code."""

    graph: Graph
    branches: Mapping[str, tuple[Place, bool]]

    def holds_at(self, sizes: Sizes) -> bool:
        binding = (text for text in self.graph._signature.conditions if not conditions.is_assumed(text))
        return all(conditions.holds(text, sizes) for text in (*binding, *self.branches))


def widest_graph(
    model: nn.Module, examples: Sequence[Tensor], path: Path, retrace: Callable[[Mapping[Place, bool]], Path] | None
) -> Graph:
    """`retrace` traces with the given outcomes of branches. Without it, the graph keeps to `path`."""
    if path.branches:
        trials, forced, tried = _SizeTrials(model, path.graph, examples), dict[Place, bool](), set[Place]()
        path = trials.widened(path)
        while retrace and len(tried) < _MOST_TRACES and (turn := trials.promising_turn(path, tried)):
            tried.update(turn)
            try:
                other = retrace(forced | turn)
            except FxqError:
                continue
            if other.graph._signature.inputs == path.graph._signature.inputs:
                other = trials.widened(other)
                if trials.accepted(other) > trials.accepted(path):
                    path, forced = other, forced | turn
        if forced:
            trials.drop_assumptions(path)
    graph = path.graph
    graph._signature = dataclasses.replace(graph._signature, conditions=(*graph._signature.conditions, *path.branches))
    needs: dict[Place, str] = {}
    for condition, (place, _) in path.branches.items():
        needs.setdefault(place, condition)  # a line that every layer runs is told once
    graph._notes += [f"The model branches at {place}, so the graph needs {text}." for place, text in needs.items()]
    return graph


class _SizeTrials:
    def __init__(self, model: nn.Module, graph: Graph, examples: Sequence[Tensor]) -> None:
        self._model, self._examples, self._signature = model, examples, graph._signature
        self._sizes = {name: each.shape[axis] for each in self._signature.inputs for axis, name in each.axes.items()}
        self._expected: dict[tuple[int, ...], list[Any] | None] = {}
        self._verdicts: dict[tuple[Any, ...], bool | None] = {}

    def widened(self, path: Path) -> Path:
        """Without the branches beyond which the graph still equals the model."""
        kept = (text for text in path.branches if not (self._is_triable(text) and self._holds_beyond(text, path.graph)))
        return Path(path.graph, {text: path.branches[text] for text in kept})

    def drop_assumptions(self, path: Path) -> None:
        """On a path that the example does not take, operators assume sizes that the path is not meant for."""
        signature = path.graph._signature
        kept = (t for t in signature.conditions if not (conditions.is_assumed(t) and self._holds_beyond(t, path.graph)))
        path.graph._signature = dataclasses.replace(signature, conditions=tuple(kept))

    def promising_turn(self, path: Path, tried: set[Place]) -> dict[Place, bool]:
        """A branch whose other side might serve for both. That of an assertion does not run."""
        for condition, (place, outcome) in path.branches.items():
            if place not in tried and self._is_triable(f"not ({condition})"):
                beyond = self._beyond(condition, path.graph)
                if not beyond or any(self._of_model(sizes) for sizes in beyond):
                    return {place: not outcome}
        return {}

    def accepted(self, path: Path) -> set[tuple[int, ...]]:
        larger = (
            self._sizes | {name: size + step}
            for name in self._sizes
            for size in (self._largest(name) + 1, _HUGE)
            for step in (0, 1)
        )
        return {tuple(sizes.values()) for sizes in (*self._around(self._sizes), *larger) if path.holds_at(sizes)}

    def _is_triable(self, condition: str) -> bool:
        """Whether small sizes show all that happens where it fails: it is about a remainder, or holds above them."""

        def holds_above(name: str) -> bool:
            low, *high = (
                conditions.holds(condition, self._sizes | {name: size})
                for size in (self._largest(name) + 1, _HUGE, _HUGE + 1)
            )
            return any(high) if "%" in condition else low and all(high)

        return all(map(holds_above, conditions.axes_in(condition)))

    def _largest(self, name: str) -> int:
        """Of the sizes to try. Copies of a single row would show nothing."""
        return 2 * self._sizes[name] + 8 if self._sizes[name] > 1 else 1

    def _around(self, names: Collection[str]) -> list[Sizes]:
        return [self._with(dict.fromkeys(names, 1)), *(sizes for name in names for sizes in self._along[name])]

    @functools.cached_property
    def _along(self) -> dict[str, list[Sizes]]:
        """For each axis, the sizes to try as it grows."""
        along = {}
        for name, example in self._sizes.items():
            largest = self._largest(name)
            near = (*range(_NEAR), *range(example - _NEAR, example + _NEAR))
            sizes = sorted({*near, *range(largest, 0, -1 - largest // _STEPS)})
            along[name] = [self._with({name: size}) for size in sizes if 0 < size <= largest]
        return along

    def _with(self, changes: Sizes) -> Sizes:
        """Other axes of the same size follow if they must, as where a mask's length is tied to its input's."""
        sizes, moves = self._sizes | changes, {self._sizes[name]: size for name, size in changes.items()}
        for name, size in self._sizes.items():
            if name not in changes and size in moves:
                sizes = min(sizes, sizes | {name: moves[size]}, key=self._count_unmet)
        return sizes

    def _count_unmet(self, sizes: Sizes) -> int:
        return sum(not conditions.holds(text, sizes) for text in self._signature.conditions)

    def _beyond(self, condition: str, graph: Graph) -> list[Sizes]:
        """A few sizes at which it fails, and the tracer's conditions hold: the nearest, the extremes and the middle."""
        failing = [
            sizes for sizes in self._around(conditions.axes_in(condition)) if not conditions.holds(condition, sizes)
        ]
        nearest = sorted(failing, key=lambda sizes: sum(abs(sizes[name] - self._sizes[name]) for name in sizes))
        orders = nearest, failing, failing[::-1], failing[len(failing) // 2 :]
        firsts = (next(filter(Path(graph, {}).holds_at, order), None) for order in orders)
        return [sizes for sizes in firsts if sizes]

    def _holds_beyond(self, condition: str, graph: Graph) -> bool:
        found = []
        for sizes in self._beyond(condition, graph):
            if (key := (graph, *sizes.values())) not in self._verdicts:
                self._verdicts[key] = self._agrees(graph, sizes)
            if self._verdicts[key] is False:
                return False
            found.append(self._verdicts[key])
        return any(found)

    def _agrees(self, graph: Graph, sizes: Sizes) -> bool | None:
        """None if neither runs."""
        expected = self._of_model(sizes)
        try:
            with torch.no_grad(), keeping_random_state(self._model):
                actual = graph._compiled()(*(tensor.to(graph.device) for tensor in self._resized(sizes)))
        except (RuntimeError, IndexError, ValueError, ArithmeticError):
            return None if expected is None else False
        return expected is not None and are_same_results(self._model, expected, actual)

    def _of_model(self, sizes: Sizes) -> list[Any] | None:
        if (key := tuple(sizes.values())) not in self._expected:
            self._expected[key] = results_of(self._model, self._signature, self._resized(sizes))
        return self._expected[key]

    def _resized(self, sizes: Sizes) -> list[Tensor]:
        """Cut, or extended by random rows. A period could hide a difference between chunks and the whole."""
        tensors = []
        for tensor, described in zip(self._examples, self._signature.inputs, strict=True):
            for axis, name in described.axes.items():
                drawn = torch.randint(tensor.shape[axis], (sizes[name],), generator=torch.Generator().manual_seed(0))
                rows = torch.cat([torch.arange(tensor.shape[axis]), drawn])[: sizes[name]]
                tensor = tensor.index_select(axis, rows.to(tensor.device))
            tensors.append(tensor)
        return tensors
