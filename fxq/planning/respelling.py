"""Operators in the spelling that a target has kernels for, wherever they stand."""

from collections.abc import Mapping

from fxq.ir.graph import Graph
from fxq.ir.views import Operation
from fxq.planning.bytes import centring_steps
from fxq.planning.schemes import Scheme
from fxq.planning.size_only import size_only_operations
from fxq.rewrite.engine import apply_rule
from fxq.targets.target import Target


def respell(
    graph: Graph, target: Target, scheme: Scheme, overridden: Mapping[Operation, Scheme | None]
) -> dict[Operation, Scheme | None]:
    """Returns the overrides, which pass from an operation to its parts. What the user keeps float stays as it is."""
    overridden, rules = dict(overridden), target._runtime.respellings(target, scheme)
    if not rules:
        return overridden
    spared = {op for op, choice in overridden.items() if choice is None} | taken_by_own_kernels(graph, target)
    spared |= centring_steps(graph) | (size_only_operations(graph) if target.static_graph else set())
    for rule in rules:
        for op in [op for op in graph.operations.values() if op not in spared]:
            found = () if op._is_removed else rule.pattern._matches(op, {})
            if captures := next((own for own in found if not (rule.check and rule.check(**own))), None):
                before = set(graph.operations.values()) if op in overridden else None
                apply_rule(rule, op, captures)
                if before:
                    overridden |= dict.fromkeys(set(graph.operations.values()) - before, overridden[op])
    return {op: choice for op, choice in overridden.items() if not op._is_removed}


def taken_by_own_kernels(graph: Graph, target: Target) -> set[Operation]:
    """The operations that the patterns of the user's kernels match."""
    roots = graph.operations.values()
    return {op for kernel in target.kernels for root in roots for span, _ in kernel.pattern._spans(root) for op in span}
