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
_BY_UNIT = (
    "add", "div", "elu", "erf", "gelu", "hardswish", "leaky_relu", "mish", "mul", "pow", "relu", "reshape", "sigmoid",
    "silu", "softplus", "square", "sub", "tanh",
)  # fmt: skip


def outlier_copies(node: Operation, readers: list[Layer], channels: Channels) -> Iterator[ChannelTransform]:
    """Copies of the largest channels at a quantizer, and the divisors that they make room for, if that pays."""
    path, width = _path_to(node.inputs[0]), len(channels.variance)
    writers = [layer for op in path if (layer := layer_of(op))]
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
    yield ChannelTransform(path, readers, [node], copies=sources)
    divisors = (reach[sources] / level).clamp(min=1)
    yield ChannelTransform(scaling_writers(node.inputs[0]), readers, [node], divisors=divisors)


def _path_to(variable: Variable) -> list[Operation]:
    """The layers whose outputs become `variable` unit by unit and go nowhere else, and the operations on the way.

    A gated block has two such layers. An activation may be spelled out in several operations, as GPT-2's GELU is.
    """
    path, waiting = list[Operation](), [variable]
    while waiting:
        if (op := waiting.pop().producer) is None or op.output.shape[-1:] != variable.shape[-1:]:
            return []
        if op in path:
            continue
        path.append(op)
        if op.type in _BY_UNIT:
            waiting += [operand for operand in op.inputs if operand.is_tensor and set(operand.shape) - {1}]
        elif not layer_of(op):
            return []
    steps = {op for op in path if not layer_of(op)}
    inner = (op.output for op in path if op.output != variable)
    is_closed = all(steps.issuperset(value.consumers) and not value.is_output for value in inner)
    return path if is_closed and variable.sole_consumer else []


def _may_widen(layer: Layer) -> bool:
    weights = layer.weight_quantizer
    return layer.kind == "linear" and weights is not None and weights.format.block is None and is_private(layer)
