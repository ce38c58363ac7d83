"""Number formats, and the arithmetic of ONNX's QuantizeLinear and DequantizeLinear."""

import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from fxq.errors import FxqError, check_choice
from fxq.numerics.elements import ELEMENTS, ROUNDINGS, TABLES, Element, Table
from fxq.numerics.scales import SCALE_TYPES, FloatScale, PowerOfTwoScale

# The product of two scales, which a bias uses, must still be a normal float32.
SMALLEST_SCALE = 2.0**-60
_GRANULARITIES = ("tensor", "channel", "token", "pixel", "sample")


@dataclass(frozen=True)
class Format:
    """How a tensor is quantized: the type of its codes, and how many of them share a scale.

    Attributes:
        bits: 2 to 16.
        symmetric: signed with a zero point of 0, rather than unsigned with a calibrated one.
        granularity: one scale for the `"tensor"`, for each output `"channel"`, or for each block of so many inputs.
            An activation may have one for each `"token"`, each `"pixel"`, or each `"sample"` of its batch.
        rounding: "half_even", "half_up", "half_down", "half_toward_zero", "half_away_from_zero", "toward_zero" or
            "away_from_zero".
        power_of_two: scales are powers of two, so that rescaling is a shift.
        exponent_bits: 0 for integers; 4 or 5 for FP8 (E4M3, E5M2), which has 8 bits; 2 for FP4 (E2M1), which has
            4. Floats are symmetric.
        levels: in place of evenly spaced ones, `2**bits` rising integers from -128 to 127. They are symmetric too.
        scale: the type of the scales: "float32", "float16", "bfloat16", "e4m3" or "e8m0". By default they are
            float32, and start as float16 for a weight's blocks of integers.
        tensor_scale: the scales of blocks are multiples of a float32 one for the whole tensor.
        signed_scale: a symmetric block's scale may be negative, so that either side can have the longer range.
    """

    bits: int = 8
    _: KW_ONLY
    symmetric: bool = False
    granularity: Literal["tensor", "channel", "token", "pixel", "sample"] | int = "tensor"
    rounding: str = "half_even"
    power_of_two: bool = False
    exponent_bits: int = 0
    levels: tuple[int, ...] = ()
    scale: str | None = None
    tensor_scale: bool = False
    signed_scale: bool = False

    def __post_init__(self) -> None:
        if type(self.bits) is not int or not 2 <= self.bits <= 16:
            raise FxqError(f"A format has 2 to 16 bits, not {self.bits!r}.")
        if self.granularity not in _GRANULARITIES and (self.block is None or self.block < 2):
            valid = ", ".join(map(repr, _GRANULARITIES))
            raise FxqError(f"Unknown granularity {self.granularity!r}. Valid: {valid}, or a block size.")
        check_choice("rounding", self.rounding, ROUNDINGS)
        if self.exponent_bits and (self.bits, self.symmetric, self.rounding, self.exponent_bits) not in ELEMENTS:
            raise FxqError(
                "The float formats are Format(8, symmetric=True, exponent_bits=4), the same with 5, and "
                "Format(4, symmetric=True, exponent_bits=2)."
            )
        self._check_levels()
        self._check_scale()

    def _check_levels(self) -> None:
        if not isinstance(self.levels, list | tuple) or not all(type(level) is int for level in self.levels):
            raise FxqError(f"A format's levels are a tuple of integers, not {self.levels!r}.")
        object.__setattr__(self, "levels", levels := tuple(self.levels))  # a file holds a list
        if not levels:
            return
        is_rising = list(levels) == sorted(set(levels)) and -128 <= levels[0] < 0 < levels[-1] <= 127
        if len(levels) != 2**self.bits or not is_rising:
            raise FxqError(f"{self.bits} bits take {2**self.bits} rising levels of both signs, from -128 to 127.")
        if not self.symmetric or self.exponent_bits or self.rounding != "half_even":
            raise FxqError("A format with levels has symmetric=True, and neither exponent_bits nor a rounding.")
        if levels not in TABLES:
            TABLES[levels] = Table(levels)

    def _check_scale(self) -> None:
        if self.scale is not None:
            check_choice("type of scale", self.scale, SCALE_TYPES)
            if self.power_of_two:
                raise FxqError("power_of_two is a type of scale too. Drop either it or scale.")
        if self.tensor_scale and not (self.block and self.symmetric and self.scale == "e4m3"):
            raise FxqError("tensor_scale goes with symmetric=True, a block size and scale='e4m3'.")
        if self.signed_scale and not (self.block and self.symmetric):
            raise FxqError("signed_scale goes with symmetric=True and a block size.")

    @property
    def element(self) -> Element:
        if self.levels:
            return TABLES[self.levels]
        return ELEMENTS[self.bits, bool(self.symmetric), self.rounding, self.exponent_bits or 0]

    @property
    def block(self) -> int | None:
        return self.granularity if isinstance(self.granularity, int) else None

    @property
    def has_integer_blocks(self) -> bool:
        """On an activation, these only simulate what a kernel for packed weights does to its float input."""
        return self.block is not None and self.element.is_uniform

    @property
    def scale_type(self) -> FloatScale:
        if self.scale:
            return SCALE_TYPES[self.scale]
        dtype = torch.float16 if self.has_integer_blocks else torch.float32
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
        kind = "power-of-two" if self.power_of_two else self.scale
        words = " ".join(filter(None, ["signed" * self.signed_scale, kind]))
        scale = f" ({words} scale{' under a tensor scale' * self.tensor_scale})" if words else ""
        return f"{self.element} per {per}{scale}{rounding}"

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Format, **vars(self)), ()  # so that another process builds its table


MXFP4 = Format(4, symmetric=True, exponent_bits=2, granularity=32, scale="e8m0")
NVFP4 = Format(4, symmetric=True, exponent_bits=2, granularity=16, scale="e4m3", tensor_scale=True)


def tensor_scale_for(format: Format, scales: Tensor) -> Tensor:
    """The least power of two under which the format holds the largest of these scales of blocks.

    With a power of two, the scales stay exact under a larger one, which fused layers can therefore share.
    """
    return (scales.detach().abs().amax() / format.scale_type.largest).log2().ceil().exp2()


def allowed_scale(format: Format, scale: Tensor, tensor_scale: Tensor | None = None) -> Tensor:
    """`scale`, rounded to one that the format has. By default, its tensor scale follows from these scales."""
    size = (scale.abs() if format.signed_scale else scale).clamp(min=SMALLEST_SCALE)
    if format.tensor_scale:
        unit = tensor_scale_for(format, size) if tensor_scale is None else tensor_scale
        size = format.scale_type.round(size / unit) * unit
    else:
        size = format.scale_type.round(size)
    return size.where(scale >= 0, -size) if format.signed_scale else size


def weight_scale(format: Format, scale: Tensor) -> Tensor:
    """An allowed one, as a file stores it."""
    return format.scale_type.stored(allowed_scale(format, scale))


def covering_scale(format: Format, low: Tensor, high: Tensor) -> Tensor:
    """The least scale at which the levels span `low` to `high`, and zero. It is not yet rounded."""
    low, high = low.clamp(max=0), high.clamp(min=0)
    if not format.symmetric:
        return (high - low) / format.highest
    # In narrow blocks the extra negative level counts. Elsewhere, kernels may expect it to be unused.
    lowest = format.lowest if format.block and format.bits < 8 else -format.highest
    scale = torch.maximum(low / lowest, high / format.highest)
    if not format.signed_scale:
        return scale
    mirrored = torch.minimum(high / lowest, low / format.highest)
    return scale.where(scale <= -mirrored, mirrored)


def scale_and_zero_point(
    format: Format, low: Tensor, high: Tensor, tensor_scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The scale and zero point that cover `low` to `high`, and zero, as nearly as the type of scale allows."""
    scale = allowed_scale(format, covering_scale(format, low, high), tensor_scale)
    return scale, zero_point_for(format, low, scale)


def zero_point_for(format: Format, low: Tensor, scale: Tensor) -> Tensor:
    if format.symmetric:
        return torch.zeros_like(scale)
    return (low.clamp(max=0).abs() / scale).round().clamp(max=format.highest)


def quantize(values: Tensor, scale: Tensor, zero_point: Tensor, format: Format) -> Tensor:
    """Codes, held as floats. This divides: multiplying by the reciprocal rounds otherwise near ties."""
    steps = format.element.round(values / scale, may_overwrite=True)
    return steps.add_(zero_point).clamp_(format.lowest, format.highest)


def fake_quantize(values: Tensor, scale: Tensor, zero_point: Tensor, format: Format) -> Tensor:
    """`values`, quantized and dequantized. Gradients pass straight through the rounding, to the scale too."""
    if torch.is_grad_enabled() and (values.requires_grad or scale.requires_grad):
        return _StraightThrough.apply(values, scale, zero_point, format)
    return rounded_steps(values / scale, zero_point, format).mul_(scale)


def rounded_steps(exact: Tensor, zero_point: Tensor, format: Format) -> Tensor:
    """From the zero point. This may overwrite `exact`."""
    # Shifting the bounds, not the values, saves two passes.
    ends: Any = format.lowest - zero_point, format.highest - zero_point
    if type(zero_point) is Tensor and zero_point.is_cpu and not zero_point.dim() and not torch.compiler.is_compiling():
        ends = tuple(map(float, ends))  # numbers are twice as fast as tensors
    return format.element.round(exact, may_overwrite=True).clamp_(*ends)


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
