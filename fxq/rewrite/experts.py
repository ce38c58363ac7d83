"""Picking from a parameter by a tensor, as from a stack of experts, is a lookup in a table.

A fixed index needs no rule: what it picks is a constant.
"""

import math

import torch

from fxq.ir.views import Operation, Variable
from fxq.rewrite.pattern import Pattern, Rule, call
from fxq.rewrite.weights import add_layer, is_learned, permuted, reshaped


def _picks(op: Operation) -> dict[int, Variable]:
    """The index for each axis that has one."""
    if op.type == "index":
        return {axis: index for axis, index in enumerate(op["indices"]) if index}
    return {op["dim"] % len(op["self"].shape): op["index"]}


def _picks_from_weight(op: Operation) -> bool:
    return not op.output.is_constant and is_learned(op["self"])


def _check(op: Operation) -> str | None:
    picks = _picks(op)
    if any(index.dtype not in (torch.int32, torch.int64) for index in picks.values()):
        return "it picks by a mask"
    if max(picks) - min(picks) >= len(picks):
        return "the indexed axes are not adjacent"
    return "it picks single numbers" if len(picks) == len(op["self"].shape) else None


def _lookup(op: Operation) -> Variable:
    stack, picks = op["self"], _picks(op)
    others = [axis for axis in range(len(stack.shape)) if axis not in picks]
    *outer, width = (stack.shape[axis] for axis in others)
    rows = _flat_index(op, picks)
    rank, first = len(rows.shape), min(picks)
    if outer:  # each row of each matrix gets a scale of its own
        within = op.graph.add_operation("arange", [math.prod(outer)], device=op.graph.device).output
        for _ in outer:
            rows = call("unsqueeze", rows, -1)
        rows = call("add", call("mul", rows, math.prod(outer)), reshaped(within, outer))
    table = reshaped(permuted(stack, [*picks, *others]), [math.prod(stack.shape) // width, width])
    picked = add_layer(op, "embedding", table, rows)
    return permuted(picked, [*range(rank, rank + first), *range(rank), *range(rank + first, len(picked.shape))])


def _flat_index(op: Operation, picks: dict[int, Variable]) -> Variable:
    flat = None
    for axis, index in picks.items():
        size = op["self"].shape[axis]
        if not index.is_tensor:
            index = call("scalar_tensor", index, dtype=torch.int64, device=op.graph.device)
        if op.type != "index_select":  # the others count negative indices from the end
            index = call("where", call("lt", index, 0), call("add", index, size), index)
        elif not index.shape:
            index = call("unsqueeze", index, 0)
        flat = call("add", call("mul", flat, size), index) if flat else index
    assert flat is not None
    return flat


_PICKING = Pattern(("index", "index_select", "select"), name="op", where=_picks_from_weight)
RULE = Rule("experts", _PICKING, _lookup, _check)
