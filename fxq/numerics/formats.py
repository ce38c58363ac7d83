"""Integer formats, and the arithmetic of ONNX's QuantizeLinear and DequantizeLinear."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from fxq.errors import FxqError

# The product of two scales, which a bias uses, must still be a normal float32.
SMALLEST_SCALE = 2.0**-60


@dataclass(frozen=True)
class Format:
    """An integer grid.

    Attributes:
        bits: 2 to 16.
        symmetric: signed with a zero point of 0, rather than unsigned with a calibrated one.
        granularity: one scale for the `"tensor"`, for each output `"channel"`, or for each block of so many inputs.
    """

    bits: int = 8
    _: KW_ONLY
    symmetric: bool = False
    granularity: Literal["tensor", "channel"] | int = "tensor"

    def __post_init__(self) -> None:
        if type(self.bits) is not int or not 2 <= self.bits <= 16:
            raise FxqError(f"A format has 2 to 16 bits, not {self.bits!r}.")
        if self.granularity not in ("tensor", "channel") and (self.block is None or self.block < 2):
            raise FxqError(f"Unknown granularity {self.granularity!r}. Valid: 'tensor', 'channel', or a block size.")

    @property
    def block(self) -> int | None:
        return self.granularity if isinstance(self.granularity, int) else None

    @property
    def lowest(self) -> int:
        return -(2 ** (self.bits - 1)) if self.symmetric else 0

    @property
    def highest(self) -> int:
        return self.lowest + 2**self.bits - 1

    def __str__(self) -> str:
        per = f"block of {self.block}" if self.block else self.granularity
        return f"{'int' if self.symmetric else 'uint'}{self.bits} per {per}"


def fit_grid(format: Format, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and zero point that cover `low` to `high`, and zero."""
    low, high = low.clamp(max=0), high.clamp(min=0)
    scale = (torch.maximum(-low, high) if format.symmetric else high - low) / format.highest
    scale = scale.clamp(min=SMALLEST_SCALE)
    return scale, torch.zeros_like(scale) if format.symmetric else (low.abs() / scale).round()


def quantize(values: Tensor, scale: Tensor, zero_point: Tensor, format: Format) -> Tensor:
    """Integer codes, held as floats. This divides: multiplying by the reciprocal rounds otherwise near ties."""
    return (values / scale).round_().add_(zero_point).clamp_(format.lowest, format.highest)


def fake_quantize(values: Tensor, scale: Tensor, zero_point: Tensor, format: Format) -> Tensor:
    """`values` on the grid. Gradients pass straight through the rounding, to the scale too."""
    if torch.is_grad_enabled() and (values.requires_grad or scale.requires_grad):
        return _StraightThrough.apply(values, scale, zero_point, format)
    return quantize(values, scale, zero_point, format).sub_(zero_point).mul_(scale)


class _StraightThrough(torch.autograd.Function):
    """The gradients of Esser et al., "Learned Step Size Quantization" (ICLR 2020), in half the passes of autograd's."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, scale: Tensor, zero_point: Tensor, format: Format) -> Tensor:
        exact = values / scale
        unclamped = exact.round().add_(zero_point)
        codes = unclamped.clamp(format.lowest, format.highest)
        inside = unclamped.eq_(codes)  # as floats, which multiply faster than booleans
        steps = codes.sub_(zero_point)
        ctx.save_for_backward(inside, exact.mul_(inside).neg_().add_(steps))
        ctx.scale_shape = scale.shape
        return steps.mul_(scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inside, slope = ctx.saved_tensors
        for_values = gradient * inside if ctx.needs_input_grad[0] else None
        for_scale = (gradient * slope).sum_to_size(ctx.scale_shape) if ctx.needs_input_grad[1] else None
        return for_values, for_scale, None, None


def round_through(values: Tensor) -> Tensor:
    """Round to even, with the gradient of the identity."""
    return values.detach().round() + (values - values.detach())
