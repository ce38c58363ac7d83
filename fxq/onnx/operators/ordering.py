"""Sorting and searching."""

from typing import Any

import torch
from torch import Tensor

from fxq.onnx.operators.building import promoted
from fxq.onnx.operators.table import corrects


@corrects("sort.stable")
def _stable_sort(values: Tensor, _: bool | None, axis: int, descending: bool) -> tuple[Tensor, Tensor]:
    """TopK, which the plain sort becomes, keeps equal elements in order."""
    is_sortable = values.is_floating_point() or values.dtype in (torch.int32, torch.int64)
    ordered, positions = torch.ops.aten.sort.default(values if is_sortable else values.int(), axis, descending)
    return ordered.to(values.dtype), positions


@corrects("sort")
def _sort_booleans(values: Tensor, axis: int, descending: bool) -> tuple[Tensor, Tensor] | None:
    return _stable_sort(values, True, axis, descending) if values.dtype == torch.bool else None


@corrects("kthvalue")
def _kth_value(values: Tensor, k: int, axis: int, keepdim: bool) -> tuple[Tensor, ...]:
    picked = (part.select(axis, k - 1) for part in _stable_sort(values, True, axis, False))
    return tuple(part.unsqueeze(axis) if keepdim else part for part in picked)


@corrects("median.dim")
def _median(values: Tensor, axis: int, keepdim: bool) -> tuple[Tensor, ...]:
    return _kth_value(values, (values.shape[axis] + 1) // 2, axis, keepdim)


@corrects("median")
def _median_of_all(values: Tensor) -> Tensor:
    return _median(values.reshape(-1), 0, False)[0]


@corrects("searchsorted.Tensor")
def _search_sorted(
    ordered: Tensor, values: Tensor, as_int32: bool, right: bool, side: str | None, sorter: Tensor | None
) -> Tensor:
    """Counts the elements that come before each value, which needs no `sorter`."""
    ordered, values = promoted(ordered if ordered.dim() == 1 else ordered.unsqueeze(-2), values.unsqueeze(-1))
    after = ordered > values if right or side == "right" else ordered >= values
    return (~after).long().sum(-1).to(torch.int32 if as_int32 else torch.int64)


@corrects("isin.Tensor_Tensor")
def _is_in(values: Tensor, candidates: Tensor, _: Any, invert: bool) -> Tensor:
    matches = (values.unsqueeze(-1) == candidates.reshape(-1)).long().sum(-1)
    return matches == 0 if invert else matches > 0
