"""The modules that sit on a graph's edges and compute what the runtime will."""

import math
import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxq._support import internals
from fxq._support.deferred import Deferred, loaded, slices_at_once, spilled, zeros_beside
from fxq.numerics.formats import (
    Format,
    allowed_scale,
    covering_scale,
    fake_quantize,
    quantize,
    round_through,
    scale_and_zero_point,
    tensor_scale_for,
    weight_scale,
    zero_point_for,
)
from fxq.numerics.pairs import kernel_rows, limit_pairs, pair_sums

# A quarter of int32 is left for the sum of products that the bias is added to.
_LARGEST_BIAS_CODE = 0.75 * 2**31
_HEADROOM = 2  # of an activation's tensor scale, which costs only blocks that are thousands of times below the peak
EARLIER_OFFSETS = "nudges"  # what formats 1 and 2, and state_dicts of their time, call `code_offsets`


class Quantizer(nn.Module):
    """Maps a float tensor to the float values that its integer form stands for."""


class StaticQuantizer(Quantizer):
    """A quantizer with stored scales and zero points."""

    scale: Tensor
    zero_point: Tensor

    def __init__(self, format: Format, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.format = format
        # NaN until calibrated, so that a missing calibration cannot pass for a result.
        self.register_buffer("scale", torch.full(shape, math.nan))
        self.register_buffer("zero_point", torch.zeros(shape))

    def set_range(self, low: Tensor, high: Tensor) -> None:
        self.scale, self.zero_point = scale_and_zero_point(self.format, low, high)

    def broadcast_scales(self) -> tuple[Tensor, Tensor]:
        """Scales and zero points that broadcast against the values."""
        return self.scale, self.zero_point

    def limits(self, margin: float = 0.0) -> tuple[Tensor, Tensor]:
        """The least and the greatest value that it can give, and so many units of its codes beyond."""
        scale, zero_point = self.broadcast_scales()
        one, other = ((end - zero_point) * scale for end in (self.format.lowest - margin, self.format.highest + margin))
        return one.minimum(other), one.maximum(other)

    def extra_repr(self) -> str:
        return str(self.format)


class ActivationQuantizer(StaticQuantizer):
    """One scale for a tensor, or for several that must agree. It is calibrated, unless its ends are `fixed`.

    In a format with blocks, that is the tensor scale. The blocks take theirs from the values as they come.
    """

    def __init__(self, format: Format, fixed: tuple[float, float] | None = None) -> None:
        super().__init__(format, ())
        self.fixed = fixed
        if fixed:
            step = (2 * max(map(abs, fixed)) if format.symmetric else fixed[1] - fixed[0]) / 2**format.bits
            self.scale.fill_(step)
            self.zero_point.fill_(0 if format.symmetric else round(-fixed[0] / step))

    def set_range(self, low: Tensor, high: Tensor) -> None:
        if not self.fixed:
            super().set_range(low, high)
            if self.format.tensor_scale:
                self.scale = tensor_scale_for(self.format, _HEADROOM * self.scale)

    def limits(self, margin: float = 0.0) -> tuple[Tensor, Tensor]:
        low, high = super().limits(margin)
        largest = self.format.scale_type.largest if self.format.tensor_scale else 1
        return low * largest, high * largest

    def forward(self, values: Tensor) -> Tensor:
        return fake_quantize_activation(values, self.scale, self.zero_point, self.format)


class DynamicQuantizer(Quantizer):
    """Takes its scale from each tensor, sample or pixel, or from each token or block along its last axis."""

    def __init__(self, format: Format) -> None:
        super().__init__()
        self.format = format

    def forward(self, values: Tensor) -> Tensor:
        return _fake_quantize_dynamically(values, self.format)

    def extra_repr(self) -> str:
        return str(self.format)


class WeightQuantizer(StaticQuantizer):
    """Quantizes a weight whose output channels lie along `axis`. Blocks run along the rows of a matrix.

    `code_offsets` holds, for each element, the steps between its nearest code and the one that refinement chose. The
    float weight is thus never overwritten. With `paired`, neighbouring codes keep to the limit in `fxq.numerics.pairs`.
    """

    code_offsets: Tensor

    def __init__(self, format: Format, shape: tuple[int, ...], axis: int, paired: bool = False) -> None:
        super().__init__(format, _scale_shape(format, shape, axis))
        self.axis, self.paired = axis, paired
        self.register_buffer("code_offsets", torch.zeros(shape, dtype=torch.int8))
        self._cached: tuple[list[Tensor], list[tuple[int, int]], Callable[[], Tensor | None]] | None = None

    def resize(self, weight: Tensor) -> None:
        """Serve a weight of another shape. Its range is still to be set."""
        self.scale = weight.new_full(_scale_shape(self.format, weight.shape, self.axis), math.nan)
        self.zero_point, self.code_offsets = torch.zeros_like(self.scale), torch.zeros_like(weight, dtype=torch.int8)

    def grouped(self, weight: Tensor) -> Tensor:
        """The values that each scale must cover, one row for each."""
        if self.format.block:
            return in_blocks(weight, self.format.block).flatten(0, 1)
        rows = kernel_rows(weight.movedim(self.axis, 0))
        if self.paired:  # sums that fit the range before rounding stay within the limit after it
            rows = torch.cat([rows, pair_sums(rows)], dim=1)
        return rows.reshape(self.scale.numel(), -1)

    def set_range(self, low: Tensor, high: Tensor) -> None:
        low, high = low.reshape(self.scale.shape), high.reshape(self.scale.shape)
        self.scale = weight_scale(self.format, covering_scale(self.format, low, high))
        self.zero_point = zero_point_for(self.format, low, self.scale)
        self.code_offsets = zeros_beside(self.code_offsets, torch.int8)

    def follow(self, weight: Tensor) -> None:
        """Beside a weight that stays in its file, the offsets take no memory either."""
        if isinstance(weight, Deferred):
            self.code_offsets = zeros_beside(weight, torch.int8)

    def broadcast_scales(self) -> tuple[Tensor, Tensor]:
        weight = self.code_offsets  # which has its shape
        return spread(self.scale, self.format, weight), spread(self.zero_point, self.format, weight)

    def codes(self, weight: Tensor) -> Tensor:
        def chosen(values: Tensor, scale: Tensor, zero_point: Tensor, offsets: Tensor) -> Tensor:
            return self.format.element.moved(quantize(values, scale, zero_point, self.format), offsets)

        if not isinstance(weight, Deferred):
            return chosen(weight.detach(), *self.broadcast_scales(), self.code_offsets)
        # A few rows at a time, and in place: a head may take a good share of all memory.
        tensors = (codes := weight.scratch(), *self.broadcast_scales(), loaded(self.code_offsets))
        for part in zip(*(tensor.expand_as(codes).split(slices_at_once(codes)) for tensor in tensors), strict=True):
            part[0].copy_(chosen(*part))
        return codes

    def set_codes(self, weight: Tensor, codes: Tensor) -> None:
        codes = limit_pairs(codes) if self.paired else codes
        nearest = quantize(weight, *self.broadcast_scales(), self.format)
        offsets = self.format.element.steps_between(nearest, codes).clamp_(-127, 127).to(torch.int8)
        self.code_offsets = spilled(offsets) if isinstance(weight, Deferred) else offsets

    def forward(self, weight: Tensor) -> Tensor:
        if torch.is_grad_enabled() and weight.requires_grad:
            return self._dequantized(weight) + (weight - weight.detach())
        sources = [weight, self.scale, self.zero_point, self.code_offsets]
        if torch.compiler.is_compiling() or any(type(t) not in (Tensor, nn.Parameter, Deferred) for t in sources):
            return self._dequantized(weight)
        # The cache keeps its sources alive, so that no other tensor can take their ids.
        versions = [(id(tensor), internals.writes_to(tensor)) for tensor in sources]
        if self._cached is None or self._cached[1] != versions or (rounded := self._cached[2]()) is None:
            with torch.inference_mode(False):
                rounded = self._dequantized(weight)
            # Of a weight that stays in its file, only for as long as a run holds it anyway.
            self._cached = sources, versions, weakref.ref(rounded) if isinstance(weight, Deferred) else lambda: rounded
        return rounded

    def release(self) -> None:
        """Free the cached weight."""
        self._cached = None

    def _dequantized(self, weight: Tensor) -> Tensor:
        scale, zero_point = self.broadcast_scales()
        return self.codes(weight).sub_(zero_point).mul_(scale)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.release()  # or it would stay on the device that the model leaves
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        if f"{prefix}{EARLIER_OFFSETS}" in state:
            state[f"{prefix}code_offsets"] = state.pop(f"{prefix}{EARLIER_OFFSETS}")
        super()._load_from_state_dict(state, prefix, *others)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cached": None}


class BiasQuantizer(Quantizer):
    """Adds refinement's `correction` to a bias and, before an integer kernel, rounds the sum to so many `bits`.

    `sources` are the quantizers of that kernel's input and weight. Without them the bias stays float.
    """

    correction: Tensor

    def __init__(
        self, channels: int, sources: tuple[ActivationQuantizer, WeightQuantizer] | None, bits: int = 32
    ) -> None:
        super().__init__()
        self.bits, self.largest_code = bits, min(2 ** (bits - 1) - 1, _LARGEST_BIAS_CODE)
        self.sources = sources  # in a tuple they do not become submodules, and so stand once in a state_dict
        self.register_buffer("correction", torch.zeros(channels))

    @property
    def scale(self) -> Tensor:
        assert self.sources is not None
        return bias_scale(self.sources[0].scale, self.sources[1].scale, len(self.correction))

    def codes(self, bias: Tensor) -> Tensor:
        return round_through((bias + self.correction) / self.scale).clamp(-self.largest_code, self.largest_code)

    def make_room(self, bias: Tensor) -> None:
        """Enlarge the weight's scales until no bias overflows, even if it is corrected by half."""
        if self.sources is None:
            return
        activation, weight = self.sources
        needed = (bias + self.correction).abs() * 1.5 / self.largest_code / activation.scale
        if weight.scale.numel() == 1:
            needed = needed.amax()
        elif weight.scale.numel() < len(needed):  # the groups of a transposed convolution share their scales
            needed = needed.view(-1, weight.scale.numel()).amax(0)
        needed = allowed_scale(weight.format, needed.reshape(weight.scale.shape))
        if not isinstance(weight.code_offsets, Deferred) or (needed > weight.scale).any():
            weight.code_offsets = weight.code_offsets * (needed <= weight.scale)
        weight.scale = torch.maximum(weight.scale, needed)

    def forward(self, bias: Tensor) -> Tensor:
        return bias + self.correction if self.sources is None else self.codes(bias) * self.scale

    def extra_repr(self) -> str:
        return "float32" if self.sources is None else f"int{self.bits}"


def fake_quantize_activation(values: Tensor, scale: Tensor, zero_point: Tensor, format: Format) -> Tensor:
    """With the calibrated scale of a whole tensor."""
    if format.tensor_scale:
        return _fake_quantize_dynamically(values, format, scale.detach())
    return fake_quantize(values, scale, zero_point, format)


def _fake_quantize_dynamically(values: Tensor, format: Format, tensor_scale: Tensor | None = None) -> Tensor:
    if not values.numel():
        return values
    if format.granularity == "tensor":
        return fake_quantize(values, *scale_and_zero_point(format, *values.detach().aminmax()), format)
    if format.granularity in ("pixel", "sample"):
        axes = [1] if format.granularity == "pixel" else list(range(1, values.dim()))
        ends = values.detach().amin(axes, keepdim=True), values.detach().amax(axes, keepdim=True)
        return fake_quantize(values, *scale_and_zero_point(format, *ends), format)
    blocks = in_blocks(values, format.block or values.shape[-1])
    ends = blocks.detach().amin(-1, keepdim=True), blocks.detach().amax(-1, keepdim=True)
    rounded = fake_quantize(blocks, *scale_and_zero_point(format, *ends, tensor_scale), format)
    return rounded.flatten(-2)[..., : values.shape[-1]]


def _scale_shape(format: Format, shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    groups = [size if dim == axis and format.granularity != "tensor" else 1 for dim, size in enumerate(shape)]
    if format.block:
        groups[1] = math.ceil(shape[1] / format.block)
    return tuple(groups)


def bias_scale(input_scale: Tensor, weight_scales: Tensor, channels: int) -> Tensor:
    scales = input_scale * weight_scales.flatten()
    return scales if len(scales) == 1 else scales.repeat(channels // len(scales))


def spread(scales: Tensor, format: Format, weight: Tensor) -> Tensor:
    """Scales or zero points, repeated over their blocks so that they broadcast against `weight`."""
    return scales if format.block is None else scales.repeat_interleave(format.block, 1)[:, : weight.shape[1]]


def in_blocks(values: Tensor, block: int) -> Tensor:
    # Zero lies in every range, so padding a ragged last block with it changes no scale.
    spare = -values.shape[-1] % block
    padded = F.pad(values, (0, spare)) if spare else values
    return padded.unflatten(-1, (padded.shape[-1] // block, block))
