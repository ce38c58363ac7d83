"""Cross-layer equalization (Nagel et al., "Data-Free Quantization", ICCV 2019), driven by activation ranges.

A positive factor on a channel passes unchanged through ReLU, pooling and residual additions. So the layers that write a
channel can stretch it to fill its quantizer's range, and the layers that read it shrink it back, at no cost when run.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fxq.calibration.calibrator import activation_sites, free_sites, make_room_for_biases
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers, layer_of
from fxq.ir.views import Operation, Variable, passes_scale
from fxq.numerics.quantizers import ActivationQuantizer
from fxq.passes.balancing import Balancing
from fxq.passes.channels import (
    Channels,
    Reader,
    activation_noise,
    cover,
    is_private,
    is_uniform,
    scale_inputs,
    scale_outputs,
)

# Short of 1, a quiet channel keeps headroom for inputs that calibration did not see.
_STRENGTHS = (0.0, 0.25, 0.5, 0.65, 0.8)
_SPATIAL = ("max_pool", "avg_pool", "adaptive_avg_pool", "upsample_")


@dataclass
class _Space:
    """Tensors that must all scale their channels alike."""

    axes: dict[Variable, int] = field(default_factory=dict)
    writers: dict[Layer, None] = field(default_factory=dict)
    readers: dict[Layer, None] = field(default_factory=dict)
    is_closed: bool = True

    def producers(self) -> list[Operation]:
        return [variable.producer for variable in self.axes if variable.producer]

    def sites(self) -> list[Operation]:
        return [op for op in self.producers() if isinstance(op.quantizer, ActivationQuantizer)]


class Equalize(Balancing):
    name = "equalization"

    def axes(self, graph: Graph) -> dict[Variable, int]:
        spaces = _closed_spaces(graph)
        axes = {site.output: space.axes[site.output] for space in spaces for site in space.sites()}
        return axes | {reader.input: reader.channel_axis for space in spaces for reader in space.readers}

    def balance(self, graph: Graph, channels: dict[Variable, Channels]) -> bool:
        """`channels` is kept up to date for the outputs of quantizers."""
        spaces = _closed_spaces(graph)
        for space in spaces:
            _apply(space, _best_divisors(space, channels), channels)
        make_room_for_biases(all_layers(graph))
        return bool(spaces)


def _closed_spaces(graph: Graph) -> list[_Space]:
    spaces: list[_Space] = []
    seen: set[Variable] = set()
    free = {site.output for site in free_sites(graph) if is_uniform(site)}
    bound = {site.output for site in activation_sites(graph)} - free
    for layer in all_layers(graph):
        if layer.kind in ("conv", "linear") and layer.op.output not in seen:
            spaces.append(_explore(layer.op.output, layer.channel_axis))
            seen.update(spaces[-1].axes)
    usable = (space for space in spaces if space.is_closed and space.readers and bound.isdisjoint(space.axes))
    return [space for space in usable if not free.isdisjoint(space.axes)]


def _explore(start: Variable, axis: int) -> _Space:
    space, waiting = _Space(), [(start, axis)]
    while waiting:
        variable, axis = waiting.pop()
        if variable in space.axes:
            space.is_closed &= space.axes[variable] == axis
            continue
        space.axes[variable] = axis
        space.is_closed &= variable.producer is not None and not variable.is_output
        for op in filter(None, (variable.producer, *variable.consumers)):
            is_producer = op == variable.producer
            if layer := layer_of(op):
                (space.writers if is_producer else space.readers)[layer] = None
                fits = layer.kind != "conv_transpose" and layer.channel_axis == axis and is_private(layer)
                space.is_closed &= fits and (
                    is_producer or (layer.input == variable and layer.weight_quantizer is not None)
                )
            elif (linked := _linked(op, axis, is_producer)) is not None and variable in dict(linked):
                waiting += linked
            else:
                space.is_closed = False
    return space


def _linked(op: Operation, axis: int, axis_is_of_output: bool) -> list[tuple[Variable, int]] | None:
    """The inputs and output of `op` with their channel axes, if a positive factor on each channel passes through it."""
    first, spatial = op.inputs[0] if op.inputs else op.output, -1 - axis
    if op.type in ("flatten", "reshape") and (producer := _pooled(first)) and op.output.shape == first.shape[:2]:
        axes = (1 - len(producer.output.shape), -1)
        return [(first, axes[0]), (op.output, axes[1])] if axis == axes[axis_is_of_output] else None
    if op.type == "add" and len(op.inputs) == 2 and op.inputs[0].shape == op.inputs[1].shape:
        return [(variable, axis) for variable in (*op.inputs, op.output)]
    passes = (
        op.type in ("quantize", "relu", "leaky_relu")
        or (op.type == "clamp" and len(op.inputs) == 1 and op["min"] == 0)
        or (op.type == "pad" and passes_scale(op) and len(op["pad"]) <= 2 * spatial)
        or (op.type.startswith(_SPATIAL) and op.type.endswith(f"{spatial}d"))
    )
    return [(first, axis), (op.output, axis)] if passes else None


def _pooled(variable: Variable) -> Operation | None:
    """The global pooling that yields `variable`, whose spatial sizes are thus 1 for every input."""
    producer = variable.producer
    if producer and producer.quantizer:
        return _pooled(producer.inputs[0])
    return (
        producer
        if producer and producer.type.startswith("adaptive_avg_pool") and set(producer["output_size"]) == {1}
        else None
    )


def _best_divisors(space: _Space, channels: Mapping[Variable, Channels]) -> Tensor:
    readers = {layer: Reader(layer) for layer in space.readers}
    energy = torch.stack([reader.energy for reader in readers.values()]).sum(0)
    sites = {site: channels[site.output] for site in space.sites()}

    def reach(profiles: Iterable[Channels]) -> Tensor:
        return torch.stack([own.reach() for own in profiles]).amax(0)

    def noise(strength: float, half: int) -> Tensor:
        divisors = reach(own.half(half) for own in sites.values()) ** strength
        terms = [
            activation_noise(site, own.half(half), own.half(1 - half), energy, divisors) for site, own in sites.items()
        ]
        terms += [reader.weight_noise(channels[layer.input], divisors) for layer, reader in readers.items()]
        return torch.stack(terms).sum()

    best = torch.stack([noise(strength, 0) + noise(strength, 1) for strength in _STRENGTHS]).argmin()
    return reach(sites.values()) ** energy.new_tensor(_STRENGTHS).take(best)


def _apply(space: _Space, divisors: Tensor, channels: dict[Variable, Channels]) -> None:
    for layer in space.writers:
        scale_outputs(layer, 1 / divisors)
    for layer in space.readers:
        scale_inputs(layer, divisors)
    for site in space.sites():
        channels[site.output] = channels[site.output].mapped(divisors)
        cover(site, channels[site.output])
    for clamp in space.producers():
        if clamp.type == "clamp" and clamp["max"] is not None:
            # ReLU6 gets a bound for each channel. None lies below the old one, so the quantizer still absorbs it.
            bounds = (clamp["max"] / divisors).view(-1, *[1] * (-1 - space.axes[clamp.output]))
            graph = clamp.graph
            stretched = graph.add_operation("clamp", [clamp["self"], torch.zeros_like(bounds), bounds], name=clamp.name)
            stretched._origin.update({"module": clamp.module, "source": clamp.source})
            graph.replace(clamp.output, stretched.output)
            graph.remove(clamp)
