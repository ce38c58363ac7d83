"""Activations, and arithmetic on floats."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq.onnx.operators.building import as_float, as_tensor, node, promoted
from fxq.onnx.operators.table import again, corrects


def _softplus(values: Tensor) -> Tensor:
    return node("Softplus", [values], values)


@corrects("log_sigmoid")
def _log_sigmoid(values: Tensor) -> Tensor:
    """The logarithm of a sigmoid that has underflowed is infinite."""
    return -_softplus(-values)


@corrects("logaddexp")
def log_add_exp(left: Tensor, right: Tensor) -> Tensor:
    # Equal infinities have no difference.
    gap = torch.where(left == right, 0.0, (left - right).abs())
    return torch.maximum(left, right) + _softplus(-gap)


@corrects("logaddexp2")
def _log_add_exp2(left: Tensor, right: Tensor) -> Tensor:
    return log_add_exp(left * math.log(2), right * math.log(2)) / math.log(2)


@corrects("log1p special_log1p")
def _log1p(values: Tensor) -> Tensor | None:
    """Adds back what `1 + x` rounds away of a small `x`."""
    if values.is_complex():
        return None
    small = (values := as_float(values)).clamp(-0.5, 0.5)
    rounded = 1 + small
    return (1 + values).log() + (small - (rounded - 1)) / rounded


@corrects("expm1 special_expm1")
def _expm1(values: Tensor) -> Tensor | None:
    """Unlike `exp(x) - 1`, this keeps the digits of a small `x`."""
    return None if values.is_complex() else (values / 2).tanh() * (as_float(values).exp() + 1)


@corrects("rrelu")
def _rrelu(values: Tensor, lower: float, upper: float, training: bool, _: object) -> Tensor | None:
    return None if training else F.leaky_relu(values, (lower + upper) / 2)


@corrects("clamp clip hardtanh")
def _clamp(values: Tensor, low: Any, high: Any) -> Tensor | None:
    """ONNX takes a missing bound for the largest float. The exporter has no overload for an integer and a float."""
    if values.is_floating_point() and (low is None) != (high is None):
        return _clamp_between(values, -math.inf if low is None else low, math.inf if high is None else high)
    kinds = {isinstance(bound, float | torch.SymFloat) for bound in (low, high) if bound is not None}
    return _clamp_between(as_float(values), low, high) if len(kinds) == 2 else None


@corrects("clamp_min")
def _clamp_min(values: Tensor, low: Any) -> Tensor | None:
    return _clamp(values, low, None)


@corrects("clamp_max")
def _clamp_max(values: Tensor, high: Any) -> Tensor | None:
    return _clamp(values, None, high)


def _clamp_between(values: Tensor, low: Any, high: Any) -> Tensor:
    if isinstance(low, int | float) and isinstance(high, int | float):
        return values.clamp(float(low), float(high))
    return values.maximum(as_tensor(low, values.dtype)).minimum(as_tensor(high, values.dtype))


@corrects("signbit")
def _has_sign_bit(values: Tensor) -> Tensor:
    values = as_float(values)
    return (values < 0) | (values.reciprocal() < 0)  # the second finds -0.0


def _negated_where(condition: Tensor, values: Tensor) -> Tensor:
    return values * (1 - 2 * condition.to(values.dtype))


@corrects("copysign.Tensor copysign.Scalar")
def _copysign(magnitude: Tensor, sign: Any) -> Tensor:
    magnitude, sign = map(as_float, promoted(magnitude, sign))
    return _negated_where(_has_sign_bit(sign), magnitude.abs())


@corrects("atan2 arctan2")
def atan2(y: Tensor, x: Tensor) -> Tensor:
    """The exporter's is off by up to a whole turn where either is zero, as in the first bin of any real spectrum."""
    y, x = map(as_float, promoted(y, x))
    acute = torch.where(y == 0, 0.0, (y / x).abs().atan())
    return _negated_where(_has_sign_bit(y), torch.where(_has_sign_bit(x), math.pi - acute, acute))


@corrects("hypot")
def _hypot(left: Tensor, right: Tensor) -> Tensor:
    longer, shorter = left.abs().maximum(right.abs()), left.abs().minimum(right.abs())
    return longer * (1 + torch.where(longer == shorter, 1.0, shorter / longer) ** 2).sqrt()


@corrects("fmax fmin", passes_operator=True)
def _extreme_ignoring_nan(operator: Any, left: Tensor, right: Tensor) -> Tensor:
    pick = torch.maximum if operator is torch.ops.aten.fmax.default else torch.minimum
    left, right = promoted(left, right)
    if not left.is_floating_point():
        return pick(left, right)
    return pick(torch.where(left.isnan(), right, left), torch.where(right.isnan(), left, right))


def _divides_exactly(divisor: Any) -> bool:
    return isinstance(divisor, int | float) and abs(math.frexp(divisor)[0]) == 0.5


def _floor_division(dividend: Any, divisor: Any) -> tuple[Tensor, Tensor]:
    """The quotient and remainder of floats. Flooring their rounded ratio would make `1 // 0.1` ten, not nine."""
    dividend, divisor = promoted(dividend, divisor)
    rest = dividend.fmod(divisor)
    overshoots = rest.sign() * divisor.sign() < 0
    quotient = ((dividend - rest) / divisor).round() - overshoots.to(rest.dtype)
    return torch.where(divisor == 0, dividend / divisor, quotient), torch.where(overshoots, rest + divisor, rest)


def _has_float(*operands: Any) -> bool:
    return any(v.is_floating_point() if isinstance(v, Tensor) else isinstance(v, float) for v in operands)


@corrects("floor_divide floor_divide.Scalar")
def _floor_divide(dividend: Tensor, divisor: Any) -> Tensor | None:
    if not _has_float(dividend, divisor):
        return None
    if _divides_exactly(divisor):
        return None if dividend.is_floating_point() else dividend.float() // divisor
    return _floor_division(dividend, divisor)[0]


@corrects("div.Tensor_mode div.Scalar_mode")
def _div(dividend: Tensor, divisor: Any, mode: str | None) -> Tensor | None:
    return _floor_divide(dividend, divisor) if mode == "floor" else None


@corrects("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")
def _remainder(dividend: Any, divisor: Any) -> Tensor | None:
    is_inexact = _has_float(dividend, divisor) and not _divides_exactly(divisor)
    return _floor_division(dividend, divisor)[1] if is_inexact else None


@corrects("softmax.int log_softmax.int", passes_operator=True)
def _softmax_of_integers(operator: Any, values: Tensor, axis: int, dtype: torch.dtype | None) -> Tensor | None:
    return again(operator, values.to(dtype), axis, None) if dtype and not values.is_floating_point() else None


@corrects("where.Scalar where.ScalarOther where.ScalarSelf")
def _where(condition: Tensor, left: Any, right: Any) -> Tensor:
    """PyTorch 2.11 fails to promote the types of these."""
    return torch.where(condition, *promoted(left, right))
