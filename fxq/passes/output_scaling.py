"""Output-channel scaling, where a convolution's result leaves the integer kernels.

Equalization stops at a norm, or at a curved activation such as GELU. There the small channels are scaled up in the
weights, and one multiplication after the quantizer scales them back.
"""

import dataclasses
from collections.abc import Iterator

import torch

from fxq.calibration.calibrator import free_quantizer_nodes
from fxq.calibration.discarded import useful_range
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, layer_of
from fxq.ir.views import Operation, Variable
from fxq.passes.channels import Channels, activation_noise, is_private, is_uniform
from fxq.passes.transforms import ChannelTransform

_STRENGTHS = (0.0, 0.35, 0.5, 0.65, 0.8, 0.9)
_PRICE_OF_OPERATOR = 2.0  # the factor by which the noise must fall
_CURVED = ("gelu", "hardswish", "mish", "silu")
_NORMS = ("group_norm", "instance_norm")


def scalable_outputs(graph: Graph) -> dict[Operation, Layer]:
    """The quantizers between a convolution and a norm or curved activation, each with its convolution."""
    writers = {node: layer_of(node.inputs[0].producer) for node in free_quantizer_nodes(graph) if is_uniform(node)}
    return {
        node: layer
        for node, layer in writers.items()
        if layer and layer.kind == "conv" and layer.op.output.sole_consumer and is_private(layer)
        and (reader := node.output.sole_consumer) and reader.type in (*_CURVED, *_NORMS)
        and not reader._choice.requantizes
    }  # fmt: skip


def output_scaling(node: Operation, layer: Layer, profiles: dict[Variable, Channels]) -> Iterator[ChannelTransform]:
    """If it pays."""
    [reader], channels = node.children, profiles[node.output]
    channels = dataclasses.replace(channels, lows=channels.lows.clamp(min=useful_range(node.output)[0]))
    # A norm gives every channel the same weight, however small it was.
    energy = 1 / (channels.variance + reader["eps"]) if reader.type in _NORMS else torch.ones_like(channels.variance)

    def cost(strength: float, half: int) -> torch.Tensor:
        seen, unseen = channels.half(half), channels.half(1 - half)
        noise = activation_noise(node, seen, unseen, energy, seen.reach() ** strength)
        return noise * (_PRICE_OF_OPERATOR if strength else 1)

    costs = torch.stack([cost(strength, 0) + cost(strength, 1) for strength in _STRENGTHS])
    if strength := _STRENGTHS[int(costs.argmin())]:
        profiles[node.output] = channels
        yield ChannelTransform([layer.op], [], [node], divisors=channels.reach() ** strength)
