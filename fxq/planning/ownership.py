"""Which layers each quantizer is there for."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers, layers_of
from fxq.ir.views import Operation, passes_scale
from fxq.numerics.quantizers import ActivationQuantizer, DynamicQuantizer
from fxq.planning.size_only import size_only_operations

Move = frozenset[Operation]


def quantizers_by_move(graph: Graph) -> dict[Move, set[nn.Module]]:
    """For each set of layers, the quantizers that go once all of them are raised. Those of biases are left out."""
    graph._adopt(graph.plan)
    layers = quantized_layers(graph)
    groups: dict[Move, set[Any]] = {Move([op]): {layer.weight_quantizer for layer in own} for op, own in layers.items()}
    leaders = leaders_of(graph) if (plan := graph.plan) and plan.backend._prefers_integers else {}
    for site in input_sites(graph):
        needers, writer = set(readers_of(site, layers)), nearest_writer(site, layers)
        needers |= {leader for op in _operators_on(site) if (leader := leaders.get(op)) in layers}
        ends_kernel = writer and writer._choice.requantizes and site.parents[0].name in writer._choice.operations
        if writer and (not needers or ends_kernel):
            needers.add(writer)
        if needers:
            groups.setdefault(Move(needers), set()).add(site._operator)
    return groups


def activation_quantizers_by_move(graph: Graph) -> dict[Move, set[nn.Module]]:
    """What raising only the bits of activations changes."""
    groups = quantizers_by_move(graph).items()
    return {move: {own for own in group if isinstance(own, ActivationQuantizer)} for move, group in groups}


def leaders_of(graph: Graph) -> dict[Operation, Operation]:
    """For each operation, itself or the latest layer upstream. On an NPU it computes with that layer's bits."""
    leaders, known = dict[Operation, Operation](), size_only_operations(graph)
    for op in (op for op in graph.operations.values() if op not in known):
        if upstream := [op] if layers_of(op) else [leaders[own] for own in op.parents if own in leaders]:
            leaders[op] = max(upstream)
    return leaders


def _operators_on(site: Operation) -> list[Operation]:
    """Those that compute from the values on its grid."""
    readers = (op for op in site.children if not op.quantizer)
    return [own for op in readers for own in (_operators_on(op) if passes_scale(op) else [op])]


def quantized_layers(graph: Graph) -> dict[Operation, list[Layer]]:
    """The user's own. A helper goes with the layer before it."""
    found = defaultdict(list)
    for layer in all_layers(graph):
        if layer.weight_quantizer and not layer.is_helper:
            found[layer.op].append(layer)
    return dict(found)


def stored_quantizers(layers: Sequence[Layer]) -> set[nn.Module]:
    """Those of weights and biases."""
    return {own for layer in layers for own in (layer.weight_quantizer, layer.bias_quantizer) if own}


def input_sites(graph: Graph) -> list[Operation]:
    return [op for op in graph.operations.values() if isinstance(op.quantizer, ActivationQuantizer | DynamicQuantizer)]


def readers_of(site: Operation, layers: Mapping[Operation, list[Layer]]) -> list[Operation]:
    """The layers whose input lies on the grid of `site`."""
    found, waiting = [], site.children
    while waiting:
        if (op := waiting.pop()) in layers:
            found += [op] if layers[op][0].input.quantizer is site.quantizer else []
        elif not op.quantizer and op.output.quantizer is site.quantizer:
            waiting += op.children
    return found


def nearest_writer(site: Operation, layers: Mapping[Operation, list[Layer]]) -> Operation | None:
    """The latest layer upstream of `site`."""
    op: Operation | None = site
    while op and op not in layers:
        op = max(op.parents, default=None)
    return op
