"""A back end's rewrites, as far as they can be applied to the user's calls."""

from dataclasses import replace
from typing import Any

from fxq.errors import FxqError
from fxq.ir.graph import Graph
from fxq.ir.views import Operation, Variable
from fxq.planning.backend import Schemes
from fxq.planning.planner import Planner
from fxq.planning.size_only import size_only_operations
from fxq.rewrite.engine import apply_rule, first_match
from fxq.rewrite.pattern import Rule


def decompose_calls(graph: Graph, planner: Planner) -> None:
    """The hook of a decomposed call computes it from its tensors alone, and so without settings such as its dropout.

    That is worth it only for a back end without float, which would otherwise refuse the model.
    """
    if planner.backend._has_float:
        return
    spared = size_only_operations(graph) | planner.backend._spared(graph)
    for rule in planner.backend.rewrites(graph, dict.fromkeys(graph.operations.values(), planner.scheme)):
        for op in list(graph.operations.values()):
            if op not in spared and first_match(rule, op) is not None:
                _apply_within_call(graph, rule, op)


def place_or_refuse(graph: Graph, planner: Planner, overridden: Schemes) -> None:
    try:
        planner.place(graph, overridden)
    except FxqError as error:
        if planner.backend._has_float:
            raise
        raise FxqError(f"{error} `quantize` may take the model: it decomposes more than training can.") from error


def _apply_within_call(graph: Graph, rule: Rule, op: Operation) -> None:
    """Aliases hide the other calls from the rule. If it drops one, it has copied values that training will change."""
    aliases = [graph.insert_before(op, port, "alias") for port, read in enumerate(op.inputs) if read.is_tensor]

    def rewrite(**captures: Any) -> list[Variable] | None:
        results = [result] if isinstance(result := rule.rewrite(**captures), Variable) else list(result or ())
        if {step for result in results for step in result.upstream()}.issuperset(aliases):
            return results
        graph._erase_unused(results)
        return None

    if (captures := first_match(rule, op)) is not None:
        apply_rule(replace(rule, rewrite=rewrite), op, captures)
    for alias in aliases:
        graph.remove(alias)
