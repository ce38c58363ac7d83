"""Operators on integers, booleans and sizes, where ONNX or its runtimes have them for floats alone."""

import operator
from typing import Any

import torch
from torch import Tensor

from fxq._support import internals
from fxq.onnx.operators.building import as_tensor, promoted
from fxq.onnx.operators.table import again, corrects


def _is_boolean(value: Any) -> bool:
    return value.dtype == torch.bool if isinstance(value, Tensor) else isinstance(value, bool)


@corrects("round floor ceil trunc")
def _round(values: Tensor) -> Tensor | None:
    return None if values.is_floating_point() else values.clone()


@corrects("relu")
def _relu(values: Tensor) -> Tensor | None:
    return values.maximum(as_tensor(0, values.dtype)) if values.dtype == torch.int64 else None


@corrects("__lshift__.Tensor __lshift__.Scalar")
def _shift_left(values: Tensor, bits: Any) -> Tensor:
    return again(torch.ops.aten.bitwise_left_shift.Tensor, *promoted(values, bits))


@corrects("__rshift__.Tensor __rshift__.Scalar")
def _shift_right(values: Tensor, bits: Any) -> Tensor:
    return again(torch.ops.aten.bitwise_right_shift.Tensor, *promoted(values, bits))


@corrects("add.Tensor add.Scalar")
def _add(left: Tensor, right: Any, alpha: Any) -> Tensor | None:
    return torch.logical_or(*promoted(left, right)) if _is_boolean(left) and _is_boolean(right) and alpha else None


@corrects("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def _where(condition: Tensor, chosen: Any, other: Any) -> Tensor | None:
    if not (_is_boolean(chosen) and _is_boolean(other)):
        return None
    return (condition & as_tensor(chosen, torch.bool)) | (~condition & as_tensor(other, torch.bool))


@corrects("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(values: Tensor, mask: Tensor, filler: Any) -> Tensor | None:
    return _where(mask, as_tensor(filler, torch.bool), values) if _is_boolean(values) else None


@corrects(operator.floordiv)
def _floor_divide_sizes(dividend: Any, divisor: Any) -> Any:
    """ONNX rounds a negative quotient towards zero, which breaks `-(-length // 4)`."""
    if not all(isinstance(size, int | torch.SymInt) for size in (dividend, divisor)):
        return None
    if not any(map(internals.may_be_negative, (dividend, divisor))):
        return None
    return (dividend - dividend % divisor) // divisor
