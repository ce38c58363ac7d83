"""The modules that sit on a graph's edges and compute what the runtime will."""

import math
import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxq._support import internals
from fxq._support.deferred import Deferred, is_vast, joined_rows, row_reader, spilled
from fxq._support.memory import Rows, in_rows, slices_at_once
from fxq.numerics.formats import (
    Format,
    allowed_scale,
    covering_scale,
    fake_quantize,
    quantize,
    round_through,
    rounded_steps,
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

    def in_place(self, values: Tensor) -> Tensor:
        """`forward` without gradients, which may overwrite `values`."""
        if self.format.tensor_scale:
            return self(values)
        return rounded_steps(values.div_(self.scale), self.zero_point, self.format).mul_(self.scale)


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
    float weight is thus never overwritten. Until some are chosen, one zero stands for all. With `paired`, neighbouring
    codes keep to the limit in `fxq.numerics.pairs`. A large weight is worked on a few rows at a time.
    """

    code_offsets: Tensor

    def __init__(self, format: Format, shape: tuple[int, ...], axis: int, paired: bool = False) -> None:
        super().__init__(format, _scale_shape(format, shape, axis))
        self.axis, self.paired = axis, paired
        self.register_buffer("code_offsets", torch.zeros((), dtype=torch.int8).expand(shape))
        self._cached: tuple[list[Tensor], list[tuple[int, int]], Callable[[], Tensor | None]] | None = None

    def resize(self, weight: Tensor) -> None:
        """Serve a weight of another shape. Its range is still to be set."""
        self.scale = weight.new_full(_scale_shape(self.format, weight.shape, self.axis), math.nan)
        self.zero_point, self.code_offsets = torch.zeros_like(self.scale), _no_offsets(weight)

    def grouped(self, weight: Tensor) -> Tensor:
        """The values that each scale must cover, one row for each."""
        if self.format.block:
            return in_blocks(weight, self.format.block).flatten(0, 1)
        rows = kernel_rows(weight.movedim(self.axis, 0))
        if self.paired:  # sums that fit the range before rounding stay within the limit after it
            parts = (torch.cat([part, pair_sums(part)], 1) for part in rows.split(slices_at_once(rows)))
            rows = torch.cat([torch.stack([part.amin(1), part.amax(1)], 1) for part in parts])
        return rows.reshape(self.scale.numel(), -1)

    def set_range(self, low: Tensor, high: Tensor) -> None:
        low, high = low.reshape(self.scale.shape), high.reshape(self.scale.shape)
        self.scale = weight_scale(self.format, covering_scale(self.format, low, high))
        self.zero_point = zero_point_for(self.format, low, self.scale)
        self.code_offsets = _no_offsets(self.code_offsets)

    @property
    def has_offsets(self) -> bool:
        """Whether they take memory. They may be zero even so."""
        return any(self.code_offsets.stride()) or self.code_offsets.numel() == 1

    def broadcast_scales(self, rows: Rows = ...) -> tuple[Tensor, Tensor]:
        scale, zero_point = (
            spread(grid[rows] if grid.dim() and len(grid) > 1 else grid, self.format, self.code_offsets)
            for grid in (self.scale, self.zero_point)
        )
        return scale, zero_point

    def codes(self, weight: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return _whole(self._reader(weight, self._codes), weight, dtype)

    def errors(self, weight: Tensor) -> Callable[[Rows], Tensor]:
        """Gives those of rounding, for some rows."""
        return self._reader(weight, lambda values, offsets, rows: self._rounded(values, offsets, rows).sub_(values))

    def set_codes(self, weight: Tensor, codes: Tensor) -> None:
        read, offsets = row_reader(weight), torch.empty_like(codes, dtype=torch.int8)
        for rows in in_rows(weight):
            chosen = limit_pairs(codes[rows].float()) if self.paired else codes[rows].float()
            nearest = quantize(read(rows), *self.broadcast_scales(rows), self.format)
            offsets[rows] = self.format.element.steps_between(nearest, chosen).clamp_(-127, 127)
        self.code_offsets = spilled(offsets) if isinstance(weight, Deferred) else offsets

    def forward(self, weight: Tensor) -> Tensor:
        if torch.is_grad_enabled() and weight.requires_grad and not isinstance(weight, Deferred):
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
        read = self._reader(weight, self._rounded)
        return Deferred.of_rows(read, weight) if is_vast(weight) else _whole(read, weight, weight.dtype)

    def _codes(self, values: Tensor, offsets: Tensor, rows: Rows) -> Tensor:
        nearest = quantize(values, *self.broadcast_scales(rows), self.format)
        return self.format.element.moved(nearest, offsets) if self.has_offsets else nearest

    def _rounded(self, values: Tensor, offsets: Tensor, rows: Rows) -> Tensor:
        scale, zero_point = self.broadcast_scales(rows)
        codes = self._codes(values, offsets, rows)
        return (codes if self.format.symmetric else codes.sub_(zero_point)).mul_(scale)

    def _reader(self, weight: Tensor, of_rows: Callable[[Tensor, Tensor, Rows], Tensor]) -> Callable[[Rows], Tensor]:
        values, offsets = row_reader(weight), row_reader(self.code_offsets)
        return lambda rows: of_rows(values(rows), offsets(rows), rows)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.release()  # or it would stay on the device that the model leaves
        had_offsets = self.has_offsets
        super()._apply(fn, recurse)
        self.code_offsets = self.code_offsets if had_offsets else _no_offsets(self.code_offsets)
        return self

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, metadata: Any, *others: Any) -> None:
        if f"{prefix}{EARLIER_OFFSETS}" in state:
            state[f"{prefix}code_offsets"] = state.pop(f"{prefix}{EARLIER_OFFSETS}")
        if not metadata.get("assign_to_params_buffers"):
            self.hold_offsets()
        super()._load_from_state_dict(state, prefix, metadata, *others)

    def hold_offsets(self) -> None:
        """In memory of their own, as the tools that write to a buffer or save one expect."""
        if not self.has_offsets:
            self.code_offsets = self.code_offsets.contiguous()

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
        if weight.has_offsets and (needed > weight.scale).any():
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


def _whole(read: Callable[[Rows], Tensor], weight: Tensor, dtype: torch.dtype) -> Tensor:
    return read(...).to(dtype) if torch.compiler.is_compiling() else joined_rows(read, weight, dtype)


def _no_offsets(weight: Tensor) -> Tensor:
    return torch.zeros((), dtype=torch.int8, device=weight.device).expand(weight.shape)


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
