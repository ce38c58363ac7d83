"""Outputs whose rows the model chooses, as by top-k or NMS.

A near tie swaps such rows, or trades the last for another, and the result is no worse for it. So rows are matched
before they are compared, and those without a match are counted apart.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxq.ir.graph import Graph
from fxq.ir.views import Operation, Variable

_ORDERING = ("argsort", "sort", "topk")
_MOST_ROWS, _MOST_VALUES = 1 << 12, 1 << 22  # more are a dense result, not a choice
_FARTHEST_MATCH = 0.1  # in squared distance, where each feature spreads by about 1
_ROUNDS = 3


class Matched(NamedTuple):
    """Both sides, and how many of their chosen rows there were and had no match."""

    wanted: list[Tensor]
    actual: list[Tensor]
    rows: int
    lost: int


def chosen_rows(variable: Variable, values: Tensor) -> Tensor | None:
    """`values` as (samples, rows, features) on the CPU, if the model chose those rows."""
    axis = variable.graph._derived(_chosen_axes, _chosen_axes).get(variable)
    if axis is None or values.is_complex():
        return None
    rows = values.movedim(axis, 1) if axis else values.unsqueeze(0)
    return rows.unsqueeze(-1).flatten(2).to("cpu", copy=True)


def matched(wanted: Sequence[Tensor], actual: Sequence[Tensor]) -> Matched:
    """Those with three axes are `chosen_rows`, and become matrices. Those of as many rows are matched as one."""
    wanted, actual, rows, lost = list(wanted), list(actual), 0, 0
    together = defaultdict(list)
    for index, (one, other) in enumerate(zip(wanted, actual, strict=True)):
        if one.dim() == other.dim() == 3:
            together[one.shape[:2], other.shape[:2]].append(index)
    for indexes in together.values():
        ones, others = [wanted[index] for index in indexes], [actual[index] for index in indexes]
        if not _can_match(ones, others):
            for index in indexes:
                wanted[index], actual[index] = wanted[index].flatten(0, 1), actual[index].flatten(0, 1)
            continue
        samples, here, there = _pairs(*_features(ones, others))
        count = ones[0].shape[:2].numel() + others[0].shape[:2].numel()
        rows, lost = rows + count, lost + count - 2 * len(samples)
        for index in indexes:
            wanted[index], actual[index] = wanted[index][samples, here], actual[index][samples, there]
    return Matched(wanted, actual, rows, lost)


def _chosen_axes(graph: Graph) -> dict[Variable, int]:
    """Of the outputs. An axis is followed by its size, which is None where the data decides it."""
    sizes: dict[Variable, set[int | None]] = defaultdict(set)
    for op in graph.operations.values():
        inherited = {size for variable in op.inputs for size in sizes[variable]}
        for output in (output for output in op.outputs if output.shape):
            sizes[output] = {None, *inherited, *_new_size(op, output, inherited)} & set(output.shape)
    found = {}
    for output in graph.outputs.values():
        if axes := [axis for axis, size in enumerate(output.shape) if size in sizes[output]]:
            found[output] = min(axes, key=lambda axis: (output.shape[axis] is not None, axis == 0))
    return found


def _new_size(op: Operation, output: Variable, inherited: set[int | None]) -> list[int | None]:
    is_cut = op.type in ("slice", "narrow") and op.inputs[0].shape[op["dim"]] in inherited
    return [output.shape[op["dim"]]] if is_cut or op.type in _ORDERING else []


def _can_match(ones: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    """Single numbers always find a near one, which would hide their error."""
    widths = [[rows.shape[2] for rows in side] for side in (ones, others)]
    is_small = all(rows.shape[1] <= _MOST_ROWS and rows.numel() <= _MOST_VALUES for rows in (*ones, *others))
    return is_small and widths[0] == widths[1] and sum(widths[0]) > 1 and len(ones[0]) == len(others[0])


def _features(ones: Sequence[Tensor], others: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    one, other = (torch.cat([rows.double() for rows in side], 2).nan_to_num(0, 0, 0) for side in (ones, others))
    both = torch.cat([one, other], 1).flatten(0, 1)
    size = both.square().mean(0).sqrt()
    spread = (both - both.mean(0)).square().mean(0).sqrt() + size / 4  # a few rows may hardly differ
    return (one / spread).nan_to_num(0), (other / spread).nan_to_num(0)


def _pairs(one: Tensor, other: Tensor) -> tuple[Tensor, ...]:
    """The sample and the two rows of each pair that are nearest to one another."""
    distances = torch.cdist(one, other).square_() / one.shape[2]
    here, there = torch.arange(one.shape[1]), torch.arange(other.shape[1])
    distances += 1e-12 * (here[:, None] - there).abs()  # equal rows, such as padding, keep their places
    is_pair = torch.zeros_like(distances, dtype=torch.bool)
    for _ in range(_ROUNDS if distances.numel() else 0):
        is_mutual = (distances.argmin(2, True) == there) & (distances.argmin(1, True) == here[:, None])
        is_pair |= is_mutual & (distances < _FARTHEST_MATCH)
        distances.masked_fill_(is_pair.any(2, True) | is_pair.any(1, True), torch.inf)
    return is_pair.nonzero().unbind(1)
