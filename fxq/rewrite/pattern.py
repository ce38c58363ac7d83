"""Patterns over operations, and the rules made of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fxq.ir.graph import Graph
from fxq.ir.views import Operation, Variable

Captures = dict[str, Any]


class Pattern:
    """An operation, and what feeds its leading inputs.

    `Pattern("relu", Pattern("add", "x", "y"), name="relu")` captures an operation and two variables.

    Args:
        types: the operator's type, several to choose from, or None for any.
        inputs: port by port: a Pattern for the producer, a name that captures the variable, or None for anything.
            A name that stands twice must capture the same thing.
        name: captures the operation.
        where: a further condition on the operation.
        either_order: the first two inputs may be swapped.
    """

    def __init__(
        self,
        types: str | Iterable[str] | None,
        /,
        *inputs: Pattern | str | None,
        name: str = "",
        where: Callable[[Operation], object] | None = None,
        either_order: bool = False,
    ) -> None:
        self._types = None if types is None else frozenset([types] if isinstance(types, str) else types)
        self._inputs, self._name, self._where, self._either_order = inputs, name, where, either_order

    def search(self, graph: Graph) -> list[Captures]:
        """The captures of each operation that matches, in topological order."""
        found = (next(self._matches(op, {}), None) for op in graph.operations.values())
        return [captures for captures in found if captures is not None]

    def _spans(self, root: Operation) -> Iterator[tuple[list[Operation], Captures]]:
        """Each way to match at `root`: all its operations in order, and the captures."""
        for found in self._fully_named()._matches(root, {}) if self._types is None or root.type in self._types else ():
            operations = sorted({item for item in found.values() if isinstance(item, Operation)})
            yield operations, {name: item for name, item in found.items() if not name.startswith("#")}

    def _roots_over(self, op: Operation) -> list[Operation]:
        """Where a match that holds `op` could end."""
        inner = (pattern for pattern in self._inputs if isinstance(pattern, Pattern))
        above = (child for pattern in inner for root in pattern._roots_over(op) for child in root.children)
        return list(dict.fromkeys([op, *above]))

    def _fully_named(self, path: str = "#") -> Pattern:
        inputs = (p._fully_named(f"{path}{i}.") if isinstance(p, Pattern) else p for i, p in enumerate(self._inputs))
        name = self._name or path
        return Pattern(self._types, *inputs, name=name, where=self._where, either_order=self._either_order)

    def _matches(self, op: Operation | None, captures: Captures) -> Iterator[Captures]:
        if op is None or not (self._types is None or op.type in self._types):
            return
        if (self._where and not self._where(op)) or captures.get(self._name, op) != op:
            return
        captures = {**captures, self._name: op} if self._name else captures
        variables = op.inputs if self._inputs else []
        yield from _match_inputs(self._inputs, variables, captures)
        if self._either_order:
            yield from _match_inputs(self._inputs, [*variables[1::-1], *variables[2:]], captures)


def _match_inputs(
    patterns: Sequence[Pattern | str | None], variables: Sequence[Variable], captures: Captures
) -> Iterator[Captures]:
    if not patterns:
        yield captures
    elif variables:
        pattern, variable = patterns[0], variables[0]
        if isinstance(pattern, Pattern):
            options = list(pattern._matches(variable.producer, captures))
        elif pattern is None:
            options = [captures]
        else:
            options = [{**captures, pattern: variable}] if captures.get(pattern, variable) == variable else []
        for option in options:
            yield from _match_inputs(patterns[1:], variables[1:], option)


@dataclass(frozen=True)
class Rule:
    """A pattern, a check and a rewrite. Both functions take the pattern's captures as keyword arguments.

    Attributes:
        name: by which `normalize` reports and skips it. Rules of one family share it.
        rewrite: returns the variables that replace the outputs of the pattern's root, or None if it edited in place.
        check: returns why the rule must not apply here, or None.
    """

    name: str
    pattern: Pattern
    rewrite: Callable[..., Variable | Sequence[Variable] | None]
    check: Callable[..., str | None] | None = None


def call(type: str, first: Variable, *inputs: Any, **attrs: Any) -> Variable:
    """The output of a new operation."""
    return first.graph.add_operation(type, [first, *inputs], **attrs).output
