"""Scattering, gathering and rearranging."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from fxq._support.internals import statically_known_true
from fxq.onnx.operators.building import along, as_tensor, is_static
from fxq.onnx.operators.table import again, corrects

_aten = torch.ops.aten


@corrects("scatter.src scatter_add scatter_reduce.two", passes_operator=True)
def _scatter_part(operator: Any, values: Tensor, axis: int, index: Tensor, source: Tensor, *rest: Any) -> Tensor | None:
    """PyTorch reads as much of the source as there are indices. ONNX wants equal shapes."""
    pairs = enumerate(zip(index.shape, source.shape, strict=False))
    if not (longer := [dim for dim, (wanted, given) in pairs if not statically_known_true(wanted >= given)]):
        return None
    for dim in longer:
        source = _aten.slice(source, dim, 0, index.shape[dim])
    if operator is _aten.scatter_reduce.two:
        how, include_self = rest
        mean = _scatter_mean(values, axis, index, source, how, include_self)
        return operator(values, axis, index, source, how, include_self=include_self) if mean is None else mean
    return operator(values, axis, index, source)


@corrects("scatter_reduce.two")
def _scatter_mean(
    values: Tensor, axis: int, index: Tensor, source: Tensor, how: str, include_self: bool
) -> Tensor | None:
    """The exporter keeps the last of each group."""
    if how != "mean":
        return None
    sums = (values if include_self else torch.zeros_like(values)).scatter_add(axis, index, source)
    counts = torch.full_like(values, int(include_self)).scatter_add(axis, index, torch.ones_like(source))
    divisors = counts.maximum(as_tensor(1, counts.dtype))
    return torch.where(counts > 0, sums / divisors if values.is_floating_point() else sums // divisors, values)


@corrects("scatter.reduce scatter.value_reduce")
def _scatter_with_reduction(values: Tensor, axis: int, index: Tensor, source: Any, how: str) -> Tensor:
    source = source if isinstance(source, Tensor) else torch.full_like(index, source, dtype=values.dtype)
    return again(_aten.scatter_reduce.two, values, axis, index, source, "sum" if how == "add" else "prod", True)


@corrects("index_reduce")
def _index_reduce(values: Tensor, axis: int, index: Tensor, source: Tensor, how: str, include_self: bool) -> Tensor:
    spread = along(index.long(), axis, source.dim()).expand(source.shape)
    return again(_aten.scatter_reduce.two, values, axis, spread, source, how, include_self)


@corrects("index.Tensor index_put", passes_operator=True)
def _narrow_indices(operator: Any, values: Tensor, indices: Sequence[Tensor | None], *rest: Any) -> Tensor | None:
    if not any(index is not None and index.dtype == torch.int32 for index in indices):
        return None
    widened = [index.long() if index is not None and index.dtype == torch.int32 else index for index in indices]
    return again(operator, values, widened, *rest)


@corrects("index_put")
def _put_under_inner_mask(
    values: Tensor, indices: Sequence[Tensor | None], source: Tensor, accumulate: bool
) -> Tensor | None:
    """`values[:, mask] = source`."""
    masks = [index is not None and index.dtype == torch.bool for index in indices]
    if not any(masks) or all(index is not None for index in indices):
        return None
    positions: list[Any] = []
    for index, is_mask in zip(indices, masks, strict=True):
        positions += index.nonzero().unbind(1) if index is not None and is_mask else [index]
    return _aten.index_put(values, positions, source, accumulate)


@corrects("masked_select")
def _masked_select(values: Tensor, mask: Tensor) -> Tensor:
    values, mask = torch.broadcast_tensors(values, mask)
    return values.reshape(-1).index_select(0, mask.reshape(-1).nonzero().reshape(-1))


@corrects("diagonal_scatter")
def _diagonal_scatter(values: Tensor, source: Tensor, offset: int, first: int, second: int) -> Tensor:
    matrices = values.movedim((first, second), (-2, -1))
    positions = torch.arange(matrices.shape[-2] * matrices.shape[-1]).reshape(matrices.shape[-2:]).diagonal(offset)
    written = matrices.flatten(-2).scatter(-1, positions.expand(source.shape), source)
    return written.reshape(matrices.shape).movedim((-2, -1), (first, second))


@corrects("squeeze.dim")
def _squeeze(values: Tensor, axis: int) -> Tensor | None:
    """PyTorch leaves a longer axis alone, where ONNX fails."""
    return values.clone() if values.dim() and is_static(values.shape[axis]) and values.shape[axis] != 1 else None


@corrects("stack")
def _stack(tensors: Sequence[Tensor], axis: int) -> Tensor | None:
    if len(dtypes := {tensor.dtype for tensor in tensors}) == 1:
        return None
    return torch.stack([tensor.to(reduce(torch.promote_types, dtypes)) for tensor in tensors], axis)
