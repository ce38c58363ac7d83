"""Statistics of each channel, and a model of the noise that remains when channels are scaled and shifted."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fxq.ir.layers import Layer
from fxq.ir.views import Operation
from fxq.numerics.formats import scale_and_zero_point
from fxq.numerics.quantizers import ActivationQuantizer

_MOST_ROWS = 256
_SMALLEST_REACH = 1 / 256
# A clipped peak has neighbours that are clipped too, and their errors add up where rounding errors cancel.
_WEIGHT_OF_PEAK = 8.0
_LUCK = 2.0  # spreads, by which chance may lift the highest peak above its usual place


@dataclass(frozen=True)
class Channels:
    """Each channel of a tensor: its extremes in each group of samples, its mean and variance.

    A group has `rows` positions.
    """

    lows: Tensor
    highs: Tensor
    mean: Tensor
    variance: Tensor
    activity: Tensor  # the share of values that are not zero
    rows: float

    @property
    def middle(self) -> Tensor:
        return (self.lows.amin(0) + self.highs.amax(0)) / 2

    @property
    def peaks(self) -> Tensor:
        """How far each group reaches below zero, and above."""
        return torch.stack([-self.lows, self.highs]).clamp(min=0)

    def tails(self) -> tuple[Tensor, Tensor]:
        """For each side and channel, the mode and spread of a Gumbel distribution of a group's peak."""
        peaks = self.peaks
        spread = peaks.std(1, correction=0) * math.sqrt(6) / math.pi
        mode = (peaks.mean(1) - 0.577 * spread).clamp(min=0)
        # A rare, loud sample hardly moves the moments, but it shows how far the tail reaches.
        return mode, spread.maximum((peaks.amax(1) - mode) / (math.log(len(self.lows)) + _LUCK))

    def cpu(self) -> "Channels":
        figures = self.lows, self.highs, self.mean, self.variance, self.activity
        return Channels(*(tensor.cpu() for tensor in figures), self.rows)  # type: ignore[call-arg,arg-type]

    def mapped(self, divisors: Tensor | float = 1.0, shifts: Tensor | float = 0.0) -> "Channels":
        """Those of `(x - shifts) / divisors`."""
        lows, highs = ((ends - shifts) / divisors for ends in (self.lows, self.highs))
        return Channels(
            lows, highs, (self.mean - shifts) / divisors, self.variance / divisors**2, self.activity, self.rows
        )

    def above(self, floor: Tensor | float) -> "Channels":
        floor = floor.flatten() if isinstance(floor, Tensor) else floor
        lows, highs, mean = (figure.clamp(min=floor) for figure in (self.lows, self.highs, self.mean))
        return Channels(lows, highs, mean, self.variance, self.activity, self.rows)

    def picked(self, indices: Tensor) -> "Channels":
        figures = self.lows, self.highs, self.mean, self.variance, self.activity
        return Channels(*(figure[..., indices] for figure in figures), self.rows)  # type: ignore[call-arg,arg-type]

    def half(self, which: int) -> "Channels":
        """Of every other group."""
        groups = slice(which % len(self.lows), None, 2)
        return Channels(self.lows[groups], self.highs[groups], self.mean, self.variance, self.activity, self.rows)

    def reach(self, least: float = _SMALLEST_REACH) -> Tensor:
        """How much of the tensor's range each channel needs, up to 1."""
        low, high = self.lows.amin(0), self.highs.amax(0)
        span = (high.amax() - low.amin()).clamp(min=torch.finfo(torch.float32).tiny)
        # A side that is short anyway, such as the negative one of a GELU, may grow a little.
        above, below = (end.amax().clamp(min=span / 4) for end in (high, -low))
        return torch.maximum(high / above, -low / below).clamp(least, 1)


class Reader:
    """A layer, reduced to what predicts the noise that quantization adds to its output."""

    def __init__(self, layer: Layer) -> None:
        assert layer.weight_quantizer is not None
        weight = layer.weight.value
        by_group = weight.reshape(layer.groups, -1, weight.shape[1], weight[0, 0].numel())
        some = by_group[:, :: max(1, by_group.shape[1] // _MOST_ROWS)]
        share = by_group.shape[1] / some.shape[1]
        self.energy = some.square().sum((1, 3)).flatten() * share  # of the weights on each input channel
        self._peaks = some.abs().amax(3)
        self._has_one_scale = layer.weight_quantizer.format.granularity == "tensor"
        self._rounding = share * by_group.shape[3] / 12 / (2 ** (layer.weight_quantizer.format.bits - 1)) ** 2

    def weight_noise(self, inputs: Channels, divisors: Tensor) -> Tensor:
        """With the input divided by `divisors`, and the weight multiplied. Errors in the mean are corrected later."""
        groups = len(self._peaks)
        peaks = (self._peaks * divisors.view(groups, 1, -1)).amax(2)
        ranges = (peaks.amax().expand_as(peaks) if self._has_one_scale else peaks).square().sum(1)
        return self._rounding * (ranges * (inputs.variance / divisors.square()).view(groups, -1).sum(1)).sum()


def activation_noise(node: Operation, seen: Channels, unseen: Channels, energy: Tensor, divisors: Tensor) -> Tensor:
    """What a quantizer adds to the output of layers with this `energy`, with its channels divided by `divisors`.

    Its range is fitted to `seen`, and clips `unseen`. That is the price of stretching a channel that seldom fires.
    """
    assert isinstance(node.quantizer, ActivationQuantizer)
    seen, unseen = seen.mapped(divisors), unseen.mapped(divisors)
    low, high = seen.lows.amin().clamp(max=0), seen.highs.amax().clamp(min=0)
    step, _ = scale_and_zero_point(node.quantizer.format, low, high)
    clipped = ((unseen.highs - high).relu().square() + (low - unseen.lows).relu().square()).mean(0)
    return (energy * divisors.square() * (step.square() / 12 + clipped * _WEIGHT_OF_PEAK / unseen.rows)).sum()


def is_uniform(node: Operation) -> bool:
    """Whether a quantizer's steps are all alike. In a float format, a quiet channel has fine steps as it is."""
    return node.quantizer.format.element.is_uniform  # type: ignore[union-attr,return-value]


def is_private(layer: Layer | None) -> bool:
    """Whether a layer's weight and bias can be changed without copying what it shares with others."""
    return layer is not None and all(
        variable.is_parameter and read.sole_consumer == layer.op and (read == variable or variable.sole_consumer)
        for variable, read in ((layer.weight, layer.op["weight"]), (layer.bias, layer.op["bias"]))
        if variable
    )
