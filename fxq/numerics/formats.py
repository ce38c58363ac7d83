"""Number formats, and the arithmetic of ONNX's QuantizeLinear and DequantizeLinear."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from fxq.errors import FxqError, check_choice
from fxq.numerics.elements import ELEMENTS, ROUNDINGS, Element
from fxq.numerics.scales import FloatScale, PowerOfTwoScale

# The product of two scales, which a bias uses, must still be a normal float32.
SMALLEST_SCALE = 2.0**-60


@dataclass(frozen=True)
class Format:
    """How a tensor is quantized: the type of its codes, and how many of them share a scale.

    Attributes:
        bits: 2 to 16.
        symmetric: signed with a zero point of 0, rather than unsigned with a calibrated one.
        granularity: one scale for the `"tensor"`, for each output `"channel"`, or for each block of so many inputs.
        rounding: "half_even", "half_up", "half_down", "half_toward_zero", "half_away_from_zero", "toward_zero" or
            "away_from_zero".
        power_of_two: scales are powers of two, so that rescaling is a shift.
        exponent_bits: 0 for integers; 4 or 5 for FP8 (E4M3, E5M2), which has 8 bits and is symmetric.
    """

    bits: int = 8
    _: KW_ONLY
    symmetric: bool = False
    granularity: Literal["tensor", "channel"] | int = "tensor"
    rounding: str = "half_even"
    power_of_two: bool = False
    exponent_bits: int = 0

    def __post_init__(self) -> None:
        if type(self.bits) is not int or not 2 <= self.bits <= 16:
            raise FxqError(f"A format has 2 to 16 bits, not {self.bits!r}.")
        if self.granularity not in ("tensor", "channel") and (self.block is None or self.block < 2):
            raise FxqError(f"Unknown granularity {self.granularity!r}. Valid: 'tensor', 'channel', or a block size.")
        check_choice("rounding", self.rounding, ROUNDINGS)
        if self.exponent_bits and (self.bits, self.symmetric, self.rounding, self.exponent_bits) not in ELEMENTS:
            raise FxqError("The float formats are Format(8, symmetric=True, exponent_bits=4), and the same with 5.")

    @property
    def element(self) -> Element:
        return ELEMENTS[self.bits, bool(self.symmetric), self.rounding, self.exponent_bits or 0]

    @property
    def block(self) -> int | None:
        return self.granularity if isinstance(self.granularity, int) else None

    @property
    def scale_type(self) -> FloatScale:
        dtype = torch.float16 if self.block and self.element.is_uniform else torch.float32
        return PowerOfTwoScale(dtype) if self.power_of_two else FloatScale(dtype)

    @property
    def has_free_channel_scales(self) -> bool:
        """Whether each output channel has one scale, which may take any value."""
        return self.granularity == "channel" and self.scale_type.is_continuous

    @property
    def lowest(self) -> int:
        return self.element.lowest

    @property
    def highest(self) -> int:
        return self.element.highest

    def __str__(self) -> str:
        per = f"block of {self.block}" if self.block else self.granularity
        rounding = "" if self.rounding == "half_even" else f" (rounded {self.rounding})"
        return f"{self.element} per {per}{' (power-of-two scale)' * self.power_of_two}{rounding}"


def allowed_scale(format: Format, scale: Tensor) -> Tensor:
    """The least scale that the format allows, from `scale` on."""
    return format.scale_type.round_up(scale.clamp(min=SMALLEST_SCALE))


def scale_and_zero_point(format: Format, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and zero point that cover `low` to `high`, and zero."""
    low, high = low.clamp(max=0), high.clamp(min=0)
    scale = allowed_scale(format, (torch.maximum(-low, high) if format.symmetric else high - low) / format.highest)
    return scale, torch.zeros_like(scale) if format.symmetric else (low.abs() / scale).round()


def quantize(values: Tensor, scale: Tensor, zero_point: Tensor, format: Format) -> Tensor:
    """Codes, held as floats. This divides: multiplying by the reciprocal rounds otherwise near ties."""
    steps = format.element.round(values / scale, may_overwrite=True)
    return steps.add_(zero_point).clamp_(format.lowest, format.highest)


def fake_quantize(values: Tensor, scale: Tensor, zero_point: Tensor, format: Format) -> Tensor:
    """`values`, quantized and dequantized. Gradients pass straight through the rounding, to the scale too."""
    if torch.is_grad_enabled() and (values.requires_grad or scale.requires_grad):
        return _StraightThrough.apply(values, scale, zero_point, format)
    # Shifting the bounds, not the values, saves two passes.
    ends: Any = format.lowest - zero_point, format.highest - zero_point
    if type(zero_point) is Tensor and zero_point.is_cpu and not zero_point.dim() and not torch.compiler.is_compiling():
        ends = tuple(map(float, ends))  # numbers are twice as fast as tensors
    return format.element.round(values / scale, may_overwrite=True).clamp_(*ends).mul_(scale)


class _StraightThrough(torch.autograd.Function):
    """The gradients of Esser et al., "Learned Step Size Quantization" (ICLR 2020), in half the passes of autograd's."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, scale: Tensor, zero_point: Tensor, format: Format) -> Tensor:
        exact = values / scale
        steps = format.element.round(exact)
        if format.symmetric:
            steps = steps.clamp_(format.lowest, format.highest)
        else:
            steps = steps.clamp_(format.lowest - zero_point, format.highest - zero_point)
            exact = exact.add_(zero_point)
        ctx.save_for_backward(exact, steps, zero_point)
        ctx.scale_shape, ctx.format = scale.shape, format
        return steps * scale

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (exact, steps, zero_point), format, shape = ctx.saved_tensors, ctx.format, ctx.scale_shape
        passed = torch.ops.aten.hardtanh_backward(gradient, exact, format.lowest - 0.5, format.highest + 0.5)
        for_scale = None
        if ctx.needs_input_grad[1]:
            for_scale = _summed_products(gradient, steps, shape) - _summed_products(passed, exact, shape)
            for_scale = for_scale if format.symmetric else for_scale + zero_point * passed.sum_to_size(shape)
        return passed, for_scale, None, None


def _summed_products(first: Tensor, second: Tensor, shape: torch.Size) -> Tensor:
    """Down to `shape`. For one scale, or one for each row, that takes no tensor in between."""
    if first.is_contiguous() and second.is_contiguous() and first.numel() and not torch.compiler.is_compiling():
        if shape.numel() == 1:
            return first.view(-1).dot(second.view(-1)).view(shape)
        if len(shape) == first.dim() and shape.numel() == shape[0]:
            return torch.bmm(first.view(len(first), 1, -1), second.view(len(first), 1, -1).mT).view(shape)
    return (first * second).sum_to_size(shape)


def round_through(values: Tensor) -> Tensor:
    """Round to even, with the gradient of the identity."""
    return values.detach().round() + (values - values.detach())
