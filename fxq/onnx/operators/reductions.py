"""Reductions, running totals, distances and losses."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq.onnx.operators.building import along, is_static
from fxq.onnx.operators.elementwise import log_add_exp
from fxq.onnx.operators.table import again, corrects

_aten = torch.ops.aten
_MOST_DOUBLINGS = 24  # for an axis of unknown length


@corrects("argmax argmin", passes_operator=True)
def _position_of_extreme(operator: Any, values: Tensor, axis: int | None, keepdim: bool) -> Tensor | None:
    return operator(values).reshape([1] * values.dim()) if axis is None and keepdim and values.dim() > 1 else None


@corrects("max.dim min.dim", passes_operator=True)
def _extreme_of_booleans(operator: Any, values: Tensor, axis: int, keepdim: bool) -> tuple[Tensor, Tensor] | None:
    if values.dtype != torch.bool:
        return None
    extremes, positions = operator(values.int(), axis, keepdim)
    return extremes.bool(), positions


@corrects("amax amin", passes_operator=True)
def _extreme(operator: Any, values: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor | None:
    if axes:
        return None
    return operator(values, list(range(values.dim())), keepdim) if values.dim() else values.clone()


@corrects("mean")
def _mean_of_all(values: Tensor, dtype: torch.dtype | None) -> Tensor | None:
    return values.to(dtype).mean() if dtype and not values.is_floating_point() else None


@corrects("mean.dim", passes_operator=True)
def _mean(operator: Any, values: Tensor, axes: Any, keepdim: bool, dtype: torch.dtype | None) -> Tensor | None:
    if dtype and not values.is_floating_point():  # the exporter casts the mean, not what it averages
        return again(operator, values.to(dtype), axes, keepdim, None)
    return operator(values, list(range(values.dim())), keepdim, dtype=dtype) if axes is None else None


@corrects("linalg_vector_norm", passes_operator=True)
def _norm(operator: Any, values: Tensor, order: float, axes: Any, keepdim: bool, dtype: Any) -> Tensor | None:
    return operator(values, order, list(range(values.dim())), True, dtype=dtype) if axes is None and keepdim else None


def _steps_back(values: Tensor, axis: int) -> list[tuple[Tensor, Tensor]]:
    """For distances that double: the position so far before each element, and whether there is one."""
    length = values.shape[axis]
    positions = torch.arange(length)
    distances = [2**step for step in range((length - 1).bit_length() if is_static(length) else _MOST_DOUBLINGS)]
    return [((positions - far).clamp(min=0), along(positions >= far, axis, values.dim())) for far in distances]


def _running(combine: Callable[[Tensor, Tensor], Tensor], values: Tensor, axis: int) -> Tensor:
    """ONNX has a running sum alone. Each step here doubles the span that every element covers."""
    for earlier, exists in _steps_back(values, axis) if values.dim() else ():
        values = torch.where(exists, combine(values.index_select(axis, earlier), values), values)
    return values.clone()


@corrects("cumprod")
def _cumprod(values: Tensor, axis: int, dtype: torch.dtype | None) -> Tensor:
    return _running(torch.mul, values.to(dtype or (values.dtype if values.is_floating_point() else torch.int64)), axis)


@corrects("logcumsumexp")
def _log_cumsum_exp(values: Tensor, axis: int) -> Tensor:
    """The exporter shifts by the largest of all elements, so that the early ones underflow."""
    return _running(log_add_exp, values, axis)


@corrects("cummax cummin", passes_operator=True)
def _running_extreme(operator: Any, values: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    numbers = values.int() if values.dtype == torch.bool else values
    extremes = _running(torch.maximum if operator is _aten.cummax.default else torch.minimum, numbers, axis)
    positions = along(torch.arange(values.shape[axis]), axis, values.dim())
    return extremes.to(values.dtype), _running(torch.maximum, positions * (numbers == extremes), axis)


@corrects("cdist _cdist_forward")
def _cdist(left: Tensor, right: Tensor, order: float, mode: int | None) -> Tensor | None:
    rows = left.shape[-2], right.shape[-2]
    if order == 2 and is_static(*rows) and (mode == 1 or (not mode and max(rows) > 25)):
        return None  # PyTorch itself then uses a matrix product
    if order == 2 and mode != 2 and not (is_static(*rows) and max(rows) <= 25):
        squares = left.square().sum(-1, keepdim=True) + right.square().sum(-1).unsqueeze(-2)
        return (squares - 2 * left @ right.transpose(-1, -2)).clamp(min=0.0, max=math.inf).sqrt()
    return torch.linalg.vector_norm(left.unsqueeze(-2) - right.unsqueeze(-3), order, [-1])


@corrects("cross_entropy_loss")
def _cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, smoothing: float
) -> Tensor | None:
    """The exporter overlooks label smoothing, and takes no probabilities as the target."""
    if not smoothing and not target.is_floating_point():
        return None
    axis = min(1, logits.dim() - 1)
    classes = logits.shape[axis]
    weights = along(torch.ones(classes) if weight is None else weight, axis, logits.dim())
    if target.is_floating_point():
        wanted, counts = target, torch.ones_like(target).mean(axis)
    else:
        counted = (target != ignored).unsqueeze(axis)
        wanted = (target.unsqueeze(axis) == along(torch.arange(classes), axis, logits.dim())).to(logits.dtype)
        weights = weights * counted
        counts = (wanted * weights).sum(axis)
    smoothed = wanted * (1 - smoothing) + torch.ones_like(wanted) * smoothing / classes
    losses = -(F.log_softmax(logits, axis) * smoothed * weights).sum(axis)
    return losses if reduction == 0 else losses.sum() / counts.sum() if reduction == 1 else losses.sum()
