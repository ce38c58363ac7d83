"""Empirical bias correction (Nagel et al., "Data-Free Quantization", ICCV 2019)."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fxq._support.distributed import concatenated
from fxq._support.progress import track
from fxq.calibration.feeds import Feed
from fxq.calibration.running import Runner, Watcher, release_weights
from fxq.calibration.sample import sample_from
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.ir.views import Variable
from fxq.refine.channels import channel_rows, is_private
from fxq.refine.lockstep import Lockstep, steps_of

_LEAST_PASSING_SHARE = 0.25
_MOST_GAIN = 1.25


def correct_biases(graph: Graph, batches: Iterable[Any]) -> bool:
    """Layer by layer, shift each output channel so that its mean, after any ReLU, is the float model's again.

    Below 8 bits, its scale first restores its variance (Banner et al., NeurIPS 2019).
    Returns whether anything changed. The float biases are kept.
    """
    layers = {layer.op._node: layer for layer in all_layers(graph) if layer.bias_quantizer}
    feeds = sample_from(graph, batches)
    if not layers:
        return False
    wanted: dict[Layer, list[Tensor]] = {layer: [] for layer in layers.values()}
    moments: dict[Layer, list[Tensor]] = {layer: [] for layer in wanted if _may_rescale(layer)}
    bounds = {layer: _bounds_after(layer) for layer in wanted}

    def means(layer: Layer, outputs: Tensor, feed: Feed) -> Tensor:
        return channel_rows(outputs, layer.channel_axis, feed).clamp(*bounds[layer]).mean(0)

    def watcher(layer: Layer) -> Watcher:
        def watch(values: Tensor, feed: Feed) -> None:
            wanted[layer].append(means(layer, values, feed))
            if layer in moments:
                moments[layer].append(_moments(layer, values, feed))

        return watch

    run = Runner(graph, {layer.op: watcher(layer) for layer in wanted})
    for feed in feeds:
        run(feed)
    lockstep = Lockstep(graph, feeds, quantized=True)
    for node in track(steps_of(graph), "Correcting biases"):
        lockstep.advance([node])
        if layer := layers.get(node):
            outputs = [values[node] for values in lockstep.values]
            if layer in moments:
                own = [_moments(layer, *pair) for pair in zip(outputs, lockstep.feeds, strict=True)]
                _restore_spread(layer, moments[layer], own, outputs)
            actual = [means(layer, *pair) for pair in zip(outputs, lockstep.feeds, strict=True)]
            errors = concatenated(torch.stack(wanted[layer]) - torch.stack(actual))
            _shift(layer, _systematic(errors) / _passing_share(layer, outputs, bounds[layer]), outputs)
    release_weights(graph)
    return True


def _may_rescale(layer: Layer) -> bool:
    format = layer.weight_quantizer.format  # type: ignore[union-attr]
    is_free = format.granularity == "channel" and not format.power_of_two and is_private(layer)
    return format.bits < 8 and is_free and layer.kind in ("conv", "linear")


def _moments(layer: Layer, outputs: Tensor, feed: Feed) -> Tensor:
    return torch.stack(torch.var_mean(channel_rows(outputs, layer.channel_axis, feed), 0, correction=0))


def _restore_spread(layer: Layer, wanted: list[Tensor], actual: list[Tensor], outputs: list[Tensor]) -> None:
    """Least squares shrinks a noisy signal, a little in each layer. This scales each channel about its mean."""

    def pooled(moments: list[Tensor]) -> tuple[Tensor, Tensor]:
        variances, means = concatenated(torch.stack(moments)).unbind(1)
        return variances.mean(0) + means.var(0, correction=0), means.mean(0)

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
    """For each channel, those of the clamp that follows. An error in what it cuts off is no error."""
    op, bounds = layer.op.output.sole_consumer, [-math.inf, math.inf]
    if op and op.type == "relu":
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
    rows = (channel_rows(values, layer.channel_axis, Feed((), None)) for values in outputs)
    shares = torch.stack([own.clamp(*bounds).eq_(own).mean(0) for own in rows])
    return concatenated(shares).mean(0).clamp(min=_LEAST_PASSING_SHARE)


def _along_channels(layer: Layer) -> tuple[int, ...]:
    return (layer.channels, *[1] * (-1 - layer.channel_axis))


def _systematic(errors: Tensor) -> Tensor:
    """The mean of the feeds' errors, shrunk by the share of it that their scatter would explain."""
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
