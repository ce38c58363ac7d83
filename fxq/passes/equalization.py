"""Cross-layer equalization (Nagel et al., "Data-Free Quantization", ICCV 2019), driven by activation ranges.

The layers that write a channel stretch it to fill its quantizer's range, and the layers that read it shrink it back, at
no cost when run.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from fxq.calibration.calibrator import activation_sites, free_sites, make_room_for_biases
from fxq.calibration.discarded import coverable_range, useful_range
from fxq.execution.gains import noise_gains
from fxq.ir.graph import Graph
from fxq.ir.layers import all_layers
from fxq.ir.views import Operation, Variable
from fxq.passes.balancing import Balancing
from fxq.passes.channel_scales import solve
from fxq.passes.channels import Channels, is_uniform, scale_inputs, scale_outputs
from fxq.passes.protocol import Samples
from fxq.passes.spaces import Gate, Space, closed_spaces, gates_of


class Equalize(Balancing):
    """Chooses the divisors and the ranges together.

    Args:
        only_curved: keep to the channels that pass through the integer form of an activation.
        clips: whether a range may leave out peaks that were seen.
    """

    name = "equalization"

    def __init__(self, *, only_curved: bool = False, clips: bool = True) -> None:
        super().__init__()
        self._only_curved, self._clips = only_curved, clips

    def axes(self, graph: Graph) -> dict[Variable, int]:
        return {
            site.output: axis
            for site, axis in _sites(_usable_spaces(graph, self._only_curved), gates_of(graph)).items()
        }

    def balance(self, graph: Graph, channels: dict[Variable, Channels], samples: Samples) -> bool:
        """`channels` is kept up to date."""
        if not (spaces := _usable_spaces(graph, self._only_curved)):
            return False
        sites = _sites(spaces, gates := gates_of(graph))
        for site in sites:
            channels[site.output] = channels[site.output].above(useful_range(site.output)[0])
        divisors, ranges = solve(spaces, gates, channels, noise_gains(graph, samples, sites))
        for space in spaces:
            _apply(space, divisors)
        for gate in gates:
            vector = gate.factor["other"]
            vector.value = vector.value / divisors[gate.factor.output].view(vector.shape)
        for site, (low, high) in ranges.items():
            channels[site.output] = seen = channels[site.output].mapped(divisors[site.output])
            if not self._clips:
                low, high = (
                    low.minimum(seen.lows.amin()),
                    high.maximum(seen.highs.amax().clamp(max=coverable_range(site)[1])),
                )
            site._operator.set_range(low, high)
        make_room_for_biases(all_layers(graph))
        return True


def _sites(spaces: list[Space], gates: list[Gate]) -> dict[Operation, int]:
    """Each with its channel axis."""
    inside = {site: space.axes[site.output] for space in spaces for site in space.sites()}
    return inside | {gate.site: 1 - len(gate.result.shape) for gate in gates if gate.site and spaces}


def _usable_spaces(graph: Graph, only_curved: bool) -> list[Space]:
    free = {site.output for site in free_sites(graph) if is_uniform(site)}
    bound = {site.output for site in activation_sites(graph)} - free
    spaces = (own for own in closed_spaces(graph) if bound.isdisjoint(own.axes) and not free.isdisjoint(own.axes))
    return [space for space in spaces if not only_curved or any(layer.is_helper for layer in space.readers)]


def _apply(space: Space, of: Mapping[Variable, Tensor]) -> None:
    for layer in space.writers:
        scale_outputs(layer, 1 / of[layer.op.output])
    for layer in space.readers:
        scale_inputs(layer, of[layer.input])
    for clamp in space.producers():
        if clamp.type == "clamp" and clamp["max"] is not None:
            # ReLU6 gets a bound for each channel. None lies below the old one, so the quantizer still absorbs it.
            bounds = (clamp["max"] / of[clamp.output]).view(-1, *[1] * (-1 - space.axes[clamp.output]))
            graph = clamp.graph
            stretched = graph.add_operation("clamp", [clamp["self"], torch.zeros_like(bounds), bounds], name=clamp.name)
            stretched._origin.update({"module": clamp.module, "source": clamp.source, "smooths": True})
            graph.replace(clamp.output, stretched.output)
            graph.remove(clamp)
