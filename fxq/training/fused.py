"""What the trainable quantizers compute, forward and backward, in the fewest kernel launches.

The values and gradients are those of `fxq.training.quantizers`. PyTorch's fused quantizer multiplies by the reciprocal
of the scale, which rounds otherwise than the exported file near ties. So it only gets quotients, and a scale of 1.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq._support import internals
from fxq._support.precision import without_autocast
from fxq.numerics.formats import Format
from fxq.training.quantizers import NEGLIGIBLE_GAIN, PACE, Scaled, TrainableActivation


class Grid(NamedTuple):
    """A quantizer's `base` times its gain, and its zero point as an integer. Both are flat, and carry no gradient."""

    gained: Tensor
    zero_point: Tensor


def can_fuse(format: Format) -> bool:
    rounds_as_torch = format.element.is_uniform and format.rounding == "half_even"
    return rounds_as_torch and format.scale_type.is_continuous and not format.block


@torch.no_grad()
def grids_of(quantizers: Sequence[Scaled]) -> dict[Scaled, Grid]:
    learned = [quantizer for quantizer in quantizers if quantizer.mode == "learned"]
    quantizers = [*learned, *(quantizer for quantizer in quantizers if quantizer.mode != "learned")]
    stored = (
        [quantizer.base for quantizer in quantizers],
        [quantizer.zero_point for quantizer in quantizers],
        [quantizer.log_gain for quantizer in learned],
    )
    sizes = [quantizer.base.numel() for quantizer in quantizers]
    bases, zero_points, log_gains = _joined(*stored).tensor_split([sum(sizes), 2 * sum(sizes)])
    bases[: len(log_gains)].mul_(log_gains.mul_(PACE).exp_())
    return dict(zip(quantizers, map(Grid, bases.split(sizes), zero_points.int().split(sizes)), strict=True))


class RoundActivation(torch.autograd.Function):
    """The gradient of the scale goes straight to `log_gain`."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, log_gain: Tensor, grid: Grid, quantizer: TrainableActivation) -> Tensor:
        rounded, is_inside = _rounded(values, grid.gained[0], grid.zero_point, quantizer.format)
        ctx.save_for_backward(torch.addcmul(rounded, values, is_inside, value=-1), is_inside)
        ctx.gain_shape, ctx.is_learned = log_gain.shape, quantizer.mode == "learned"
        return rounded

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        slopes, is_inside = ctx.saved_tensors
        in_memory = sorted(range(slopes.dim()), key=slopes.stride, reverse=True)  # or channels-last would be copied
        row, column = (tensor.permute(in_memory).flatten() for tensor in (slopes, gradient))
        with without_autocast():  # a dot product and its factor in one
            for_gain = row.new_empty(1).addmv(row[None], column, beta=0, alpha=1 / PACE).view(ctx.gain_shape)
        passed = gradient * is_inside if ctx.needs_input_grad[0] else None
        return passed, for_gain if ctx.is_learned else for_gain * 0, None, None


class Operands(NamedTuple):
    """Of one layer. After the first two, each has a value for each row of the weight. The last two are its norm's."""

    weight: Any
    offsets: Any
    log_gain: Any
    gained: Any
    floor: Any
    peaks: Any
    bias: Any
    correction: Any
    gamma: Any
    variance: Any


class Rows:
    """Where the rows of several weights lie once these are laid end to end.

    Args:
        epsilons: for each weight, that of the BatchNorm that is folded into it, or None.
    """

    def __init__(self, shapes: Sequence[torch.Size], epsilons: Sequence[float | None], device: torch.device) -> None:
        self.shapes, self.has_norms = shapes, any(epsilon is not None for epsilon in epsilons)
        self.counts, self.sizes = [shape[0] for shape in shapes], [shape.numel() for shape in shapes]

        def for_each_row(numbers: Sequence[float], dtype: torch.dtype) -> Tensor:
            pairs = zip(self.counts, numbers, strict=True)
            return torch.cat([torch.full([count], number, dtype=dtype, device=device) for count, number in pairs])

        self.epsilon = for_each_row([epsilon or 0 for epsilon in epsilons], torch.float32)
        self.zeros, self.ones = torch.zeros_like(self.epsilon), torch.ones_like(self.epsilon)
        widths = for_each_row([shape[1:].numel() for shape in shapes], torch.int64)
        self._starts = F.pad(widths.repeat(2).cumsum(0), (1, 0))
        places = torch.arange(sum(self.sizes), device=device)
        self._row_of = torch.bucketize(places, self._starts[1:], right=True, out_int32=True)

    def spread(self, vector: Tensor) -> Tensor:
        """From a value for each row to one for each element."""
        return vector.index_select(0, self._row_of)

    def reduced(self, values: Tensor, how: str) -> Tensor:
        """The inverse, for the elements of all weights, or for two sets of them."""
        starts = self._starts[: len(self.ones) * values.shape[:-1].numel() + 1]
        rows = torch.segment_reduce(values.flatten(), how, offsets=starts, unsafe=True)  # its checks would wait
        return rows.view(*values.shape[:-1], -1)

    def weights_in(self, values: Tensor) -> list[Tensor]:
        return [part.view(shape) for part, shape in zip(values.split(self.sizes), self.shapes, strict=True)]


def round_layers(layers: Sequence[Operands], rows: Rows, format: Format, mode: str) -> list[tuple[Tensor, Tensor]]:
    """The weight and the bias that each layer computes with. An operand that a layer lacks is None."""

    def completed(layer: Operands) -> Operands:
        zeros, ones = rows.zeros[: len(layer.weight)], rows.ones[: len(layer.weight)]
        neutral = {"bias": zeros, "correction": zeros, "gamma": ones, "variance": ones}
        return layer._replace(**{name: value for name, value in neutral.items() if getattr(layer, name) is None})

    by_field = zip(*map(completed, layers), strict=True)
    results = _RoundLayers.apply(rows, format, mode, *itertools.chain(*by_field))
    return list(zip(results[: len(layers)], results[len(layers) :], strict=True))


class _RoundLayers(torch.autograd.Function):
    """Each weight is scaled by its norm's gain, rounded, and scaled back, as in `fxq.training.unfolded`."""

    @staticmethod
    def forward(ctx: Any, rows: Rows, format: Format, mode: str, *tensors: Tensor) -> tuple[Tensor, ...]:
        given, size = _by_field(tensors), sum(rows.sizes)
        joined = _joined(*given)
        weights, vectors = joined[: 2 * size].view(2, size), joined[2 * size :].view(-1, len(rows.ones))
        (deployed, offsets), (_, gained, floor, peaks, bias, correction, gamma, variance) = weights, vectors
        gain = rows.ones
        if rows.has_norms:
            gamma.masked_fill_(gamma.abs() < NEGLIGIBLE_GAIN, 1)
            gain = variance.add_(rows.epsilon).rsqrt_().mul_(gamma)
            deployed.mul_(gains := rows.spread(gain))
        if mode != "frozen":
            peaks = rows.reduced(deployed.abs(), "max")
            internals.copy_each([stored.view(-1) for stored in given.peaks], peaks.split(rows.counts))
        scale = torch.maximum(gained.mul_(peaks), floor)
        rounded, is_inside = _rounded(offsets.add_(deployed), rows.spread(scale), None, format)
        # How the result changes with the logarithms of the gain (negated) and of the scale, times the gain.
        slopes = torch.addcmul(rounded, weights, is_inside, value=-1, out=weights)
        is_learned = scale > floor if mode == "learned" else rows.zeros
        ctx.save_for_backward(slopes, is_inside, is_learned, correction, gain, gamma)
        ctx.rows, ctx.gain_shapes = rows, [stored.shape for stored in given.log_gain]
        ctx.set_materialize_grads(False)
        rounded = rounded.div_(gains) if rows.has_norms else rounded
        return *rows.weights_in(rounded), *torch.addcdiv(bias, correction, gain).split(rows.counts)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (slopes, is_inside, is_learned, correction, gain, gamma), rows = ctx.saved_tensors, ctx.rows
        arrived, of_biases = gradients[: len(rows.sizes)], gradients[len(rows.sizes) :]
        pairs = zip(gradients, (*rows.sizes, *rows.counts), strict=True)
        joined = _joined([rows.zeros[:1].expand(size) if gradient is None else gradient for gradient, size in pairs])
        for_weights, for_biases = joined.split([sum(rows.sizes), sum(rows.counts)])
        sums, for_gamma = rows.reduced(slopes * for_weights, "sum"), rows.zeros
        if rows.has_norms:
            sums = sums.clone() if sums.requires_grad else sums  # a second derivative needs it as it was
            sums[0].addcmul_(for_biases, correction)
            sums = sums / gain
            for_gamma = torch.addcdiv(rows.zeros, sums[0], gamma, value=-1)
        for_gains = torch.addcmul(rows.zeros, sums[1], is_learned, value=1 / PACE).split(rows.counts)

        def where_used(parts: Any) -> list[Tensor | None]:
            """A layer that the step did not reach gets no gradient, so that the optimizer leaves it alone."""
            return [None if gradient is None else part for gradient, part in zip(arrived, parts, strict=True)]

        found = Operands(*[[None] * len(arrived)] * len(Operands._fields))._replace(
            weight=where_used(rows.weights_in(for_weights * is_inside)),
            log_gain=where_used(map(Tensor.view, for_gains, ctx.gain_shapes)),
            bias=of_biases,
            gamma=where_used(for_gamma.split(rows.counts)),
        )
        return None, None, None, *itertools.chain(*found)


def _by_field(tensors: Sequence[Tensor]) -> Operands:
    count = len(tensors) // len(Operands._fields)
    return Operands(*(tensors[start : start + count] for start in range(0, len(tensors), count)))


def _joined(*groups: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for group in groups for tensor in group])


def _rounded(values: Tensor, scale: Tensor, zero_point: Tensor | None, format: Format) -> tuple[Tensor, Tensor]:
    """`values` on the grid, and which of them were not clipped."""
    one, zero, enabled = _constants(values.device)
    zero_point = zero if zero_point is None else zero_point
    steps, is_inside = internals.fake_quantize_with_mask(
        values / scale, one, zero_point, enabled, format.lowest, format.highest
    )
    return steps.mul_(scale), is_inside


@functools.cache
def _constants(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    one = torch.ones(1, dtype=torch.float32, device=device)
    return one, torch.zeros_like(one, dtype=torch.int32), one.long()
