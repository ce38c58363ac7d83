"""Outlier channel splitting (Zhao et al., ICML 2019), for the hidden units of a feed-forward block.

A handful of units peak ten times higher than the rest. Smoothing alone would move those peaks into the next weight.
Copies of such a unit can each carry a part of its value instead, while the weights stay as large as they were.
"""

from collections.abc import Iterator

import torch

from fxq.ir.layers import Layer, layer_of
from fxq.ir.views import Operation, Variable
from fxq.passes.channels import Channels, is_private
from fxq.passes.folding import scaling_writers
from fxq.passes.transforms import ChannelTransform

_MOST_GROWTH = 0.025  # a budget of the block's time and size when deployed
_TILE = 16  # kernels work on so many units at once
_LEAST_GAIN = 2.0  # by which the range must shrink, to pay for the wider layers
_HEADROOM = 1.5  # over the largest of the ordinary channels: on other data, other channels will be the largest
_ACTIVATIONS = ("gelu", "hardswish", "leaky_relu", "mish", "relu", "silu")


def outlier_copies(node: Operation, readers: list[Layer], channels: Channels) -> Iterator[ChannelTransform]:
    """Copies of the largest channels at a quantizer, and the divisors that they make room for, if that pays."""
    writers, width = _writers(node.inputs[0]), len(channels.variance)
    spare = int(width * _MOST_GROWTH) // _TILE * _TILE
    if not (spare and writers and all(map(_may_widen, (*writers, *readers)))):
        return
    # Each copy in turn goes to the channel whose parts are then the largest.
    reach = channels.reach()
    parts = (
        (reach[:, None] / torch.arange(1, spare + 2, device=reach.device)).flatten().sort(descending=True, stable=True)
    )
    level = parts.values[spare].maximum(_HEADROOM * reach.topk(spare).values[-1])
    if level * _LEAST_GAIN > reach.amax():
        return
    sources = torch.cat([torch.arange(width, device=reach.device), parts.indices[:spare] // (spare + 1)])
    yield ChannelTransform([layer.op for layer in writers], readers, [node], copies=sources)
    divisors = (reach[sources] / level).clamp(min=1)
    yield ChannelTransform(scaling_writers(node.inputs[0]), readers, [node], divisors=divisors)


def _writers(variable: Variable) -> list[Layer]:
    """The layers whose outputs become `variable` unit by unit, and go nowhere else: one, or two in a gated block."""
    op = variable.producer
    if op is None or not variable.sole_consumer:
        return []
    if layer := layer_of(op):
        return [layer]
    if op.type in _ACTIVATIONS:
        return _writers(op.inputs[0])
    if op.type == "mul" and len(set(op.inputs)) == 2 and all(factor.shape == variable.shape for factor in op.inputs):
        first, second = map(_writers, op.inputs)
        return first + second if first and second else []
    return []


def _may_widen(layer: Layer) -> bool:
    weights = layer.weight_quantizer
    return layer.kind == "linear" and weights is not None and weights.format.block is None and is_private(layer)
