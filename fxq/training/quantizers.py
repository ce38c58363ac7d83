"""Quantizers that train. Each starts as a calibrated one, and freezes back into one."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxq._support.distributed import whole
from fxq._support.internals import copy_each, is_in_backward
from fxq.numerics.formats import SMALLEST_SCALE, Format, allowed_scale, fake_quantize, quantize, scale_and_zero_point
from fxq.numerics.pairs import limit_pairs
from fxq.numerics.quantizers import (
    ActivationQuantizer,
    BiasQuantizer,
    DynamicQuantizer,
    Quantizer,
    StaticQuantizer,
    WeightQuantizer,
    bias_scale,
    fake_quantize_activation,
    in_blocks,
    spread,
)
from fxq.planning.insertion import constant_range

SCALE_MODES = ("learned", "averaged", "frozen")

# Adam moves every parameter by about its rate, which is small beside a logarithm but not beside a weight.
PACE = 10.0
# A BatchNorm's channel with less than this deploys nothing, and dividing by it would overflow in the backward pass.
NEGLIGIBLE_GAIN = 2.0**-40
_MOMENTUM, _WARM_UP_STEPS = 0.01, 16


class Switchable(Quantizer):
    """Its settings are part of a `state_dict`."""

    def __init__(self) -> None:
        super().__init__()
        self.enabled, self.mode = True, SCALE_MODES[0]

    def set_mode(self, mode: str) -> None:
        self.mode = mode

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.enabled, SCALE_MODES.index(self.mode)])

    def set_extra_state(self, state: Tensor) -> None:
        self.enabled, self.mode = bool(state[0]), SCALE_MODES[int(state[1])]


class TrainableDynamic(Switchable):
    def __init__(self, start: DynamicQuantizer) -> None:
        super().__init__()
        self.start = start

    def forward(self, values: Tensor) -> Tensor:
        return self.start(values.float()) if self.enabled else values

    def freeze(self) -> DynamicQuantizer:
        return copy.deepcopy(self.start)


class TrainableConstant(Switchable):
    """For an operand that is no layer's weight, such as a norm's. Its range is always that of its values."""

    def __init__(self, format: Format, *, is_mask: bool) -> None:
        super().__init__()
        self.format, self.is_mask = format, is_mask

    def forward(self, values: Tensor) -> Tensor:
        if not self.enabled:
            return values
        grid = scale_and_zero_point(self.format, *constant_range(values := values.float(), is_mask=self.is_mask))
        return fake_quantize(values, *grid, self.format)

    def freeze(self, values: Tensor) -> WeightQuantizer:
        quantizer = WeightQuantizer(self.format, values.shape, 0).to(values.device)
        quantizer.set_range(*constant_range(values, is_mask=self.is_mask))
        return quantizer


class Scaled(Switchable):
    """The scale is `base`, times a learned gain. Weight decay thus pulls it toward calibration's, not toward zero."""

    base: Tensor
    zero_point: Tensor

    def __init__(self, start: StaticQuantizer, base: Tensor) -> None:
        super().__init__()
        self.format = start.format
        self.log_gain = nn.Parameter(torch.zeros_like(torch.atleast_1d(base)))  # FSDP2 cannot shard a scalar
        self.register_buffer("base", base.clone())
        self.register_buffer("zero_point", start.zero_point.clone())

    @torch.no_grad()
    def set_mode(self, mode: str) -> None:
        if mode != self.mode:
            if self.mode == "learned":
                self.base.mul_((whole(self.log_gain).view_as(self.base) * PACE).exp())
            self.log_gain.zero_()
            self.mode = mode

    def _gained(self) -> Tensor:
        if self.mode != "learned":
            return self.base + self._idle()
        # The gradient is divided by the pace that the value is multiplied by, so that SGD takes its usual steps.
        log_gain = self.log_gain.float().view_as(self.base)
        slow = log_gain / PACE
        return self.base * (log_gain.detach() * PACE + (slow - slow.detach())).exp()

    def _idle(self) -> Tensor:
        """Zero. DistributedDataParallel wants a gradient for every parameter."""
        return self.log_gain.sum() * 0

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        """Earlier checkpoints have scalar gains. So does their optimizer's state, which the parameter must fit."""
        saved = state.get(f"{prefix}log_gain")
        if saved is not None and not self.base.dim() and saved.numel() == 1 and saved.shape != self.log_gain.shape:
            self.log_gain.data, self.log_gain.grad = self.log_gain.data.view(saved.shape), None
        super()._load_from_state_dict(state, prefix, *others)


class TrainableActivation(Scaled):
    """When averaged, the scale follows the span of the values, and so clips as much of it as calibration chose to."""

    span: Tensor
    steps: Tensor

    def __init__(self, start: ActivationQuantizer) -> None:
        super().__init__(start, start.scale)
        self.fixed, self.mode = start.fixed, "frozen" if start.fixed else self.mode
        self.register_buffer("span", torch.zeros_like(start.scale))
        self.register_buffer("steps", torch.zeros_like(start.scale))
        self.seen: tuple[Tensor, Tensor] | None = None  # the ends of the widest span in this step

    @property
    def scale(self) -> Tensor:
        return allowed_scale(self.format, self._gained()) if not self.fixed else self._gained()

    def set_mode(self, mode: str) -> None:
        if mode != self.mode and not self.fixed:
            super().set_mode(mode)
            self.steps.zero_()

    def forward(self, values: Tensor) -> Tensor:
        if not self.enabled:
            return values + self._idle().to(values.device)
        self.observe(values := values.float())
        # Tensors that must agree in their scale may lie on several devices.
        scale, zero_point = self.scale.to(values.device), self.zero_point.to(values.device)
        rounded = fake_quantize_activation(values, scale, zero_point, self.format)
        return rounded + self._idle().to(values.device) if self.format.tensor_scale else rounded

    def observe(self, values: Tensor) -> None:
        if self.training and self.mode == "averaged" and values.numel() and not is_in_backward():
            low, high = (end.to(self.span.device) for end in values.detach().aminmax())
            if self.seen is not None:
                is_wider = _span(low, high) > _span(*self.seen)
                low, high = low.where(is_wider, self.seen[0]), high.where(is_wider, self.seen[1])
            self.seen = low, high

    def freeze(self) -> ActivationQuantizer:
        quantizer = ActivationQuantizer(self.format, self.fixed)
        quantizer.scale, quantizer.zero_point = self.scale.detach().clone(), self.zero_point.clone()
        return quantizer


class TrainableWeight(Scaled):
    """Unless frozen, scales are shares of the largest weights, and so keep up with a BatchNorm that is folded in.

    `offsets` moves the weights that refinement rounded away from their nearest code onto the code that it chose.
    """

    offsets: Tensor
    peaks: Tensor
    floor: Tensor

    def __init__(self, start: WeightQuantizer, weight: Tensor) -> None:
        peaks = _peaks(weight, start.format.block, start.scale.shape)
        # A scale far above its weights is there for the bias's sake, or because they are all zero.
        is_raised = start.scale.abs() * start.format.highest > 4.1 * peaks
        super().__init__(start, torch.where(is_raised, start.scale.sign() / start.format.highest, start.scale / peaks))
        self.axis, self.paired = start.axis, start.paired
        self.register_buffer("offsets", ((start(weight) - weight) * (start.code_offsets != 0)).contiguous())
        self.register_buffer("peaks", peaks)
        self.register_buffer("floor", start.scale.abs().where(is_raised, SMALLEST_SCALE))

    def scale(self, weight: Tensor) -> Tensor:
        return self._scale(self._peaks(weight))

    def forward(self, weight: Tensor) -> Tensor:
        if not self.enabled:
            return weight + self._idle()
        weight = weight.float()
        peaks = self._peaks(weight)
        if self.training and self.mode != "frozen":
            self.peaks.copy_(peaks)
        scale, zero_point = (spread(grid, self.format, weight) for grid in (self._scale(peaks), self.zero_point))
        rounded = fake_quantize(weight + self.offsets, scale, zero_point, self.format)
        if self.paired and not self.training:  # it changes few codes, so training spares itself the time
            codes = quantize((weight + self.offsets).detach(), scale.detach(), zero_point, self.format)
            rounded = limit_pairs(codes) * scale.detach() + (rounded - rounded.detach())
        return rounded

    def freeze(self, weight: Tensor) -> WeightQuantizer:
        quantizer = WeightQuantizer(self.format, weight.shape, self.axis, self.paired)
        quantizer.scale, quantizer.zero_point = self.scale(weight).detach(), self.zero_point.clone()
        quantizer.set_codes(weight, quantize(weight + self.offsets, *quantizer.broadcast_scales(), self.format))
        return quantizer

    def _peaks(self, weight: Tensor) -> Tensor:
        return self.peaks if self.mode == "frozen" else _peaks(weight.detach(), self.format.block, self.peaks.shape)

    def _scale(self, peaks: Tensor) -> Tensor:
        scale = self._gained() * peaks
        if self.format.signed_scale:
            return allowed_scale(self.format, torch.maximum(scale.abs(), self.floor) * self.base.sign())
        return allowed_scale(self.format, torch.maximum(scale, self.floor))


class TrainableBias(Quantizer):
    """It reads the layer's weight too, for that weight's scales. Its rounding is too fine to matter to training.

    `sources` are the quantizers of the layer's input, if its kernel takes an integer bias, and of its weight.
    """

    correction: Tensor

    def __init__(self, start: BiasQuantizer, sources: tuple[TrainableActivation | None, TrainableWeight]) -> None:
        super().__init__()
        self.sources, self.bits, self.largest_code = sources, start.bits, start.largest_code
        self.register_buffer("correction", start.correction.clone())

    @property
    def enabled(self) -> bool:
        return self.sources[1].enabled

    def forward(self, bias: Tensor, weight: Tensor) -> Tensor:
        if not self.enabled:
            return bias
        bias, source = bias + self.correction, self.sources[0]
        if self.training or source is None or not source.enabled:
            return bias
        scale = bias_scale(source.scale.to(bias.device), self.sources[1].scale(weight), len(bias)).detach()
        codes = (bias.detach() / scale).round().clamp(-self.largest_code, self.largest_code)
        return codes * scale + (bias - bias.detach())

    def freeze(self, sources: tuple[ActivationQuantizer, WeightQuantizer] | None) -> BiasQuantizer:
        quantizer = BiasQuantizer(len(self.correction), sources, self.bits)
        quantizer.correction = self.correction.clone()
        return quantizer


TrainableQuantizer = TrainableActivation | TrainableBias | TrainableConstant | TrainableDynamic | TrainableWeight


def take_spans(observers: Sequence[TrainableActivation]) -> Tensor:
    """What each has seen since this was last asked. A step may not reach every one."""
    zero = observers[0].span.new_zeros(())
    ends = torch.stack([end for observer in observers for end in observer.seen or (zero, zero)])
    for observer in observers:
        observer.seen = None
    return _span(ends[0::2], ends[1::2])


@torch.no_grad()
def follow_spans(observers: Sequence[TrainableActivation], spans: Tensor) -> None:
    """Take one step's spans into the averages. The first steps only measure where an average starts."""
    stored = [getattr(observer, name) for name in ("base", "span", "steps") for observer in observers]
    base, old, steps = torch.stack(stored).view(3, -1)
    is_usable, is_warm = spans.isfinite() & (spans > 0), steps >= _WARM_UP_STEPS
    average = old.lerp(spans, (1 / (steps + 1)).masked_fill(is_warm, _MOMENTUM)).where(is_usable, old)
    new = (base * (average / old)).where(is_warm, base), average, (steps + is_usable).clamp(max=_WARM_UP_STEPS)
    copy_each(stored, [value for vector in new for value in vector.unbind()])


def _span(low: Tensor, high: Tensor) -> Tensor:
    return high.clamp(min=0) - low.clamp(max=0)


def _peaks(weight: Tensor, block: int | None, shape: torch.Size) -> Tensor:
    """The largest magnitude under each scale."""
    if block:
        return in_blocks(weight.abs(), block).amax(2)
    return weight.abs().amax([axis for axis, size in enumerate(shape) if size == 1], keepdim=True)
