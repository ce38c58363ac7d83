"""An embedding bag is a lookup, and a sum, mean or maximum over the rows of each bag."""

import math

import torch

from fxq.ir.graph import Graph
from fxq.ir.layers import is_weight
from fxq.ir.views import Operation, Variable
from fxq.rewrite.pattern import Pattern, Rule, call
from fxq.rewrite.weights import add_layer, size_of

_SUM, _MEAN, _MAX = range(3)


def reads_offsets(graph: Graph) -> bool:
    """Whether it may pool by offsets. They count from the start of a batch, which therefore cannot be cut."""
    return any(op.type == "scatter_add" and len(op.output.shape) == 1 for op in graph.operations.values())


def _is_plain_bag(bag: Operation) -> bool:
    return is_weight(bag["weight"]) and not any(variable._is_read for variable in bag.outputs[1:])


def _lookup_and_pool(bag: Operation) -> Variable:
    indices, padding = bag["indices"], bag.attrs.get("padding_idx")
    rows = add_layer(bag, "embedding", bag["weight"], indices, scale_grad_by_freq=bag["scale_grad_by_freq"])
    if bag["per_sample_weights"]:
        rows = call("mul", rows, call("unsqueeze", bag["per_sample_weights"], 1))
    column = call("unsqueeze", indices, 1)
    if padding is None:
        counted = call("ones_like", column, dtype=rows.dtype)
    else:
        is_real = call("ne", column, padding % bag["weight"].shape[0])
        counted, rows = call("to", is_real, dtype=rows.dtype), call("where", is_real, rows, _neutral(bag))
    pool = _pool_rows if _are_rows_of_a_matrix(bag) else _pool_segments
    pooled = pool(bag, rows, bag["mode"] == _MAX)
    if bag["mode"] == _SUM:
        return pooled
    counts = pool(bag, counted, False)
    if bag["mode"] == _MEAN:
        return call("div", pooled, call("clamp", counts, min=1.0))
    return call("where", call("gt", counts, 0.0), pooled, 0.0)


def _neutral(bag: Operation) -> float:
    return -math.inf if bag["mode"] == _MAX else 0.0


def _are_rows_of_a_matrix(bag: Operation) -> bool:
    """Whether the bags came as a matrix of indices, which PyTorch flattens and gives evenly spaced offsets."""
    offsets, flattening = bag["offsets"], bag["indices"].producer
    if bag["include_last_offset"] or not (flattening and flattening.type == "reshape"):
        return False
    if len(shape := flattening["self"].shape) != 2 or None in shape or offsets.shape != shape[:1]:
        return False
    if offsets.is_constant:
        return offsets.value.tolist() == [row * shape[1] for row in range(shape[0])]
    if not (spacing := offsets.producer) or spacing.type != "arange" or spacing.attrs.get("start") != 0:
        return False
    return isinstance(step := spacing.attrs.get("step"), Variable) or step == shape[1]


def _pool_rows(bag: Operation, rows: Variable, takes_maximum: bool) -> Variable:
    by_bag = call("reshape", rows, [size_of(bag["offsets"], 0), -1, rows.shape[1]])
    return call("amax" if takes_maximum else "sum", by_bag, [1])


def _pool_segments(bag: Operation, rows: Variable, takes_maximum: bool) -> Variable:
    offsets = call("to", bag["offsets"], dtype=torch.int64)
    # A row's bag is one less than the number of offsets up to it. Empty bags at the end start one place past the rows.
    places = call("pad", call("zeros_like", bag["indices"], dtype=torch.int64), [0, 1])
    starts = call("scatter_add", places, 0, offsets, call("ones_like", offsets))
    owners = call("sub", call("slice", call("cumsum", starts, 0), 0, 0, -1), 1)
    owners = call("expand", call("unsqueeze", owners, 1), [-1, rows.shape[1]])
    shape = [size_of(offsets, 0), rows.shape[1]]
    if takes_maximum:
        pooled = call("scatter_reduce", call("new_full", rows, shape, -math.inf), 0, owners, rows, "amax")
    else:
        pooled = call("scatter_add", call("new_zeros", rows, shape), 0, owners, rows)
    return call("slice", pooled, 0, 0, -1) if bag["include_last_offset"] else pooled


RULE = Rule("embedding_bag", Pattern("embedding_bag", name="bag", where=_is_plain_bag), _lookup_and_pool)
