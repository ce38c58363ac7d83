"""Balancing the channels of a convolution's output where it leaves the integer kernels.

Equalization stops at a norm, or at a curved activation such as GELU. There the quiet channels are stretched in the
weights, and one multiplication after the quantizer shrinks them back.
"""

import dataclasses
import math

import torch

from fxq.calibration.calibrator import free_sites
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, layer_of
from fxq.ir.views import Operation
from fxq.passes.channels import Channels, activation_noise, cover, is_private, is_uniform, scale_outputs

_STRENGTHS = (0.0, 0.35, 0.5, 0.65, 0.8, 0.9)
_PRICE_OF_OPERATOR = 2.0  # the factor by which the noise must fall
# Below these inputs an activation is zero, or within 1e-3 of it, so clipping there costs nothing.
_FLAT_BELOW = {"gelu": -4.0, "hardswish": -3.0, "mish": -10.0, "silu": -10.0}
_NORMS = ("group_norm", "instance_norm")


def stretchable(graph: Graph) -> dict[Operation, Layer]:
    """The quantizers between a convolution and a norm or curved activation, each with its convolution."""
    writers = {site: layer_of(site.inputs[0].producer) for site in free_sites(graph) if is_uniform(site)}
    return {
        site: layer
        for site, layer in writers.items()
        if layer and layer.kind == "conv" and layer.op.output.sole_consumer and is_private(layer)
        and (reader := site.output.sole_consumer) and reader.type in (*_FLAT_BELOW, *_NORMS)
        and not reader._choice.requantizes
    }  # fmt: skip


def shrinking_after(layer: Layer) -> Operation | None:
    """The multiplication that undoes the stretching of its output, or of a table's columns."""
    op = layer.op.output.sole_consumer
    op = op.output.sole_consumer if op and op.quantizer else op
    return op if op and op.type == "mul" and op.name.startswith("shrink") else None


def stretch(site: Operation, layer: Layer, channels: Channels) -> None:
    [reader] = site.children
    channels = dataclasses.replace(channels, lows=channels.lows.clamp(min=_FLAT_BELOW.get(reader.type, -math.inf)))
    # A norm gives every channel the same weight, however quiet it was.
    variance = channels.variance
    energy = 1 / (variance + reader["eps"]) if reader.type in _NORMS else torch.ones_like(variance)

    def cost(strength: float, half: int) -> torch.Tensor:
        seen, unseen = channels.half(half), channels.half(1 - half)
        noise = activation_noise(site, seen, unseen, energy, seen.reach() ** strength)
        return noise * (_PRICE_OF_OPERATOR if strength else 1)

    strength = _STRENGTHS[int(torch.stack([cost(own, 0) + cost(own, 1) for own in _STRENGTHS]).argmin())]
    divisors = channels.reach() ** strength
    if strength:
        scale_outputs(layer, 1 / divisors)
        factors = divisors.view(-1, *[1] * (-1 - layer.channel_axis))
        site.graph.insert_after(site.output, "mul", [factors], name="shrink")._origin["module"] = layer.op.module
    cover(site, channels.mapped(divisors))
