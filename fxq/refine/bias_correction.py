"""Empirical bias correction (Nagel et al., "Data-Free Quantization", ICCV 2019)."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fxq._distributed import concatenated
from fxq._progress import track
from fxq.calibration.feeds import Feed
from fxq.calibration.running import Runner, Watcher, release_weights
from fxq.calibration.sample import sample_from
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.refine.channels import channel_rows
from fxq.refine.lockstep import Lockstep, steps_of


def correct_biases(graph: Graph, batches: Iterable[Any]) -> bool:
    """Layer by layer, shift each output channel so that its mean is the float model's again.

    Returns whether anything changed. The float biases are kept.
    """
    layers = {layer.op._node: layer for layer in all_layers(graph) if layer.bias_quantizer}
    feeds = sample_from(graph, batches)
    if not layers:
        return False
    wanted: dict[Layer, list[Tensor]] = {layer: [] for layer in layers.values()}

    def watcher(layer: Layer) -> Watcher:
        return lambda values, feed: wanted[layer].append(_means(layer, values, feed))

    run = Runner(graph, {layer.op: watcher(layer) for layer in wanted})
    for feed in feeds:
        run(feed)
    lockstep = Lockstep(graph, feeds, quantized=True)
    for node in track(steps_of(graph), "Correcting biases"):
        lockstep.advance([node])
        if layer := layers.get(node):
            outputs = [values[node] for values in lockstep.values]
            actual = [_means(layer, *pair) for pair in zip(outputs, lockstep.feeds, strict=True)]
            _shift(layer, _systematic(concatenated(torch.stack(wanted[layer]) - torch.stack(actual))), outputs)
    release_weights(graph)
    return True


def _means(layer: Layer, outputs: Tensor, feed: Feed) -> Tensor:
    return channel_rows(outputs, layer.channel_axis, feed).mean(0)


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
        values += amounts.view(-1, *[1] * (-1 - layer.channel_axis))
