"""Empirical bias correction (Nagel et al., "Data-Free Quantization", ICCV 2019)."""

import functools
import math

import torch
from torch import Tensor

from fxq._support.distributed import concatenated
from fxq._support.progress import track
from fxq.calibration.discarded import useful_range
from fxq.execution.batches import Batch
from fxq.execution.executor import Observers
from fxq.execution.frontier import Frontier
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.ir.views import Variable
from fxq.passes.channels import is_private
from fxq.passes.gptq import Gptq
from fxq.passes.protocol import Pass, Progress, Samples

_LEAST_PASSING_SHARE = 0.25
_MOST_GAIN = 1.25


class BiasCorrection(Pass):
    name = "bias-correction"
    _samples = 32, 128

    def applies(self, progress: Progress) -> bool:
        """GPTQ leaves no error in the mean of a wide layer, but a depthwise filter has too few weights for that."""
        has_depthwise = any(layer.is_depthwise and layer.weight_quantizer for layer in all_layers(progress.calibrated))
        return progress.is_narrow or has_depthwise or Gptq.name not in progress.kept

    def observers(self, graph: Graph) -> Observers:
        self._bounds = {
            layer: _bounds_after(layer) for layer in all_layers(graph) if layer.bias_quantizer and not layer.is_helper
        }
        self._means: dict[Layer, list[Tensor]] = {layer: [] for layer in self._bounds}
        self._moments: dict[Layer, list[Tensor]] = {layer: [] for layer in self._bounds if _may_rescale(layer)}
        return {layer.op.output: functools.partial(self._observe, layer) for layer in self._bounds}

    def apply(self, graph: Graph, samples: Samples) -> bool:
        frontier = Frontier(graph, samples, quantized=True)
        for layer, bounds in track(self._bounds.items(), "Correcting biases"):
            frontier.run_through(layer.op)
            held = frontier.read(layer.op.output)
            outputs = [values for values, _ in held]
            if layer in self._moments:
                _restore_spread(layer, self._moments[layer], [_moments(layer, *pair) for pair in held], outputs)
            actual = [self._mean(layer, *pair) for pair in held]
            if len(errors := _measured(torch.stack(self._means[layer]) - torch.stack(actual))):
                _shift(layer, _systematic(errors) / _passing_share(layer, outputs, bounds), outputs)
        return bool(self._bounds)

    def _observe(self, layer: Layer, outputs: Tensor, batch: Batch) -> None:
        self._means[layer].append(self._mean(layer, outputs, batch))
        if layer in self._moments:
            self._moments[layer].append(_moments(layer, outputs, batch))

    def _mean(self, layer: Layer, outputs: Tensor, batch: Batch) -> Tensor:
        return batch.rows(outputs, layer.channel_axis).clamp(*self._bounds[layer]).mean(0)


def _may_rescale(layer: Layer) -> bool:
    format = layer.weight_quantizer.format  # type: ignore[union-attr]
    is_free = format.has_free_channel_scales and is_private(layer)
    return format.bits < 8 and is_free and layer.kind in ("conv", "linear")


def _moments(layer: Layer, outputs: Tensor, batch: Batch) -> Tensor:
    rows = batch.rows(outputs, layer.channel_axis)
    return (
        torch.stack(torch.var_mean(rows, 0, correction=0)) if len(rows) else rows.new_full((2, rows.shape[1]), math.nan)
    )


def _measured(figures: Tensor) -> Tensor:
    """Those of every rank's batches, less the batches without a position, as for an expert that no token chose."""
    figures = concatenated(figures)
    return figures[~figures.flatten(1).isnan().any(1)]


def _restore_spread(layer: Layer, wanted: list[Tensor], actual: list[Tensor], outputs: list[Tensor]) -> None:
    """Least squares shrinks a noisy signal, a little in each layer. This scales each channel about its mean."""

    def pooled(moments: list[Tensor]) -> tuple[Tensor, Tensor]:
        variances, means = _measured(torch.stack(moments)).unbind(1)
        return variances.mean(0) + (means - means.mean(0)).square().mean(0), means.mean(0).nan_to_num(0.0)

    (float_variance, _), (variance, mean) = pooled(wanted), pooled(actual)
    gains = (float_variance / variance).sqrt().nan_to_num(1.0).clamp(1 / _MOST_GAIN, _MOST_GAIN)
    weights, biases, shape = layer.weight_quantizer, layer.bias_quantizer, _along_channels(layer)
    assert weights is not None and biases is not None and layer.bias is not None
    codes = weights.codes(layer.weight.value)
    weights.scale = weights.scale * gains.view_as(weights.scale)
    weights.set_codes(layer.weight.value, codes)
    biases.correction = biases.correction + (gains - 1) * (layer.bias.value + biases.correction - mean)
    for values in outputs:
        values.sub_(mean.view(shape)).mul_(gains.view(shape)).add_(mean.view(shape))


def _bounds_after(layer: Layer) -> tuple[Tensor, Tensor]:
    """For each channel, those of the activation that follows. An error in what it cuts off is no error."""
    op, bounds = layer.op.output.sole_consumer, list[Tensor | float]((-math.inf, math.inf))
    if op and op.quantizer:
        low, high = useful_range(op.output)
        # SiLU and its kin pass so little of a negative value that they count as a ReLU here.
        is_like_relu = high == math.inf and (isinstance(low, Tensor) or low > -math.inf)
        bounds = [0.0 if is_like_relu else low, high]
    elif op and op.type == "relu":
        bounds[0] = 0.0
    elif op and op.type == "clamp" and op["self"] == layer.op.output:
        for index, bound in enumerate((op["min"], op["max"])):
            if isinstance(bound, Variable) and bound.is_constant and bound.shape == _along_channels(layer):
                bounds[index] = bound.value.flatten()
            elif isinstance(bound, int | float):
                bounds[index] = float(bound)
    low, high = (torch.as_tensor(bound, device=layer.op.graph.device) for bound in bounds)
    return low, high


def _passing_share(layer: Layer, outputs: list[Tensor], bounds: tuple[Tensor, Tensor]) -> Tensor:
    """Of each channel's values: those that a shift moves. It has a floor, as a rare channel's mean is mostly chance."""
    rows = (Batch(()).rows(values, layer.channel_axis) for values in outputs)
    shares = torch.stack([values.clamp(*bounds).eq_(values).mean(0) for values in rows])
    return _measured(shares).mean(0).clamp(min=_LEAST_PASSING_SHARE)


def _along_channels(layer: Layer) -> tuple[int, ...]:
    return (layer.channels, *[1] * (-1 - layer.channel_axis))


def _systematic(errors: Tensor) -> Tensor:
    """The mean of the batches' errors, shrunk by the share of it that their scatter would explain."""
    mean = errors.mean(0)
    if len(errors) == 1:
        return mean
    chance = errors.var(0).sum() / len(errors)
    return mean * (1 - chance / mean.square().sum()).nan_to_num(0.0).clamp(min=0)


def _shift(layer: Layer, amounts: Tensor, outputs: list[Tensor]) -> None:
    quantizer = layer.bias_quantizer
    assert quantizer is not None
    if quantizer.sources:  # stay within the room that calibration left
        amounts = amounts.clamp(-(room := quantizer.scale * quantizer.largest_code / 3), room)
    quantizer.correction = quantizer.correction + amounts
    for values in outputs:
        values += amounts.view(_along_channels(layer))
