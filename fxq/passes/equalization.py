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
from fxq.passes.channels import Channels, is_uniform, scale_inputs, scale_outputs
from fxq.passes.equalization_groups import Gate, Group, closed_groups, gates_of
from fxq.passes.equalization_solver import solve
from fxq.passes.protocol import Samples


class Equalization(Balancing):
    """Chooses the divisors and the ranges together. If it `clips`, a range may leave out peaks that were seen."""

    name = "equalization"

    def __init__(self, *, clips: bool = True) -> None:
        super().__init__()
        self._clips = clips

    def axes(self, graph: Graph) -> dict[Variable, int]:
        return {site.output: axis for site, axis in _sites(_usable_groups(graph), gates_of(graph)).items()}

    def balance(self, graph: Graph, channels: dict[Variable, Channels], samples: Samples) -> bool:
        """`channels` is kept up to date."""
        if not (groups := _usable_groups(graph)):
            return False
        sites = _sites(groups, gates := gates_of(graph))
        for site in sites:
            channels[site.output] = channels[site.output].above(useful_range(site.output)[0])
        divisors, ranges = solve(groups, gates, channels, noise_gains(graph, samples, sites))
        for group in groups:
            _apply(group, divisors)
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


def _sites(groups: list[Group], gates: list[Gate]) -> dict[Operation, int]:
    """Each with its channel axis."""
    inside = {site: group.axes[site.output] for group in groups for site in group.sites()}
    return inside | {gate.site: 1 - len(gate.result.shape) for gate in gates if gate.site and groups}


def _usable_groups(graph: Graph) -> list[Group]:
    free = {site.output for site in free_sites(graph) if is_uniform(site)}
    bound = {site.output for site in activation_sites(graph)} - free
    return [group for group in closed_groups(graph) if bound.isdisjoint(group.axes) and not free.isdisjoint(group.axes)]


def _apply(group: Group, of: Mapping[Variable, Tensor]) -> None:
    for layer in group.writers:
        scale_outputs(layer, 1 / of[layer.op.output])
    for layer in group.readers:
        scale_inputs(layer, of[layer.input])
    for clamp in group.producers():
        if clamp.type == "clamp" and clamp["max"] is not None:
            # ReLU6 gets a bound for each channel. None lies below the old one, so the quantizer still absorbs it.
            bounds = (clamp["max"] / of[clamp.output]).view(-1, *[1] * (-1 - group.axes[clamp.output]))
            graph = clamp.graph
            stretched = graph.add_operation("clamp", [clamp["self"], torch.zeros_like(bounds), bounds], name=clamp.name)
            stretched._origin.update({"module": clamp.module, "source": clamp.source, "smooths": True})
            graph.replace(clamp.output, stretched.output)
            graph.remove(clamp)
