"""The ways to make a planned graph more precise, in the order of the noise that they remove for their cost."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, layers_of
from fxq.ir.views import Operation
from fxq.planning.backend import Backend
from fxq.planning.costs import computes, float_time, is_added, mode_of, operation_time, readers_on_grid
from fxq.planning.ownership import input_quantizer_nodes, quantized_layers
from fxq.planning.ranking import Step, Term, ranked
from fxq.planning.schemes import Scheme, name_of
from fxq.planning.sizes import float_bytes, float_weight_bytes, weight_bytes

Noise = Mapping[nn.Module, float]  # for each quantizer, as a share of the outputs' power
Group = tuple[Operation, ...]  # what one kernel computes

FLOAT = 32  # bits
_DOUBT = 0.2  # of an operation's time in float. Costs may be off by so much, and a tie goes to the scheme


@dataclass(frozen=True)
class Upgrade:
    """More bits for the weights, or for the activations, of some operations.

    Attributes:
        operations: their names.
        noise: what it removes at the outputs, as predicted.
        time: what it adds, as a share of the float model's.
        size: the bytes that it adds.
    """

    operations: tuple[str, ...]
    of_weights: bool
    bits: int
    noise: float
    time: float
    size: float = 0.0


def upgrades(graph: Graph, noise: Noise, held: Collection[str], share: float, *, for_speed: bool) -> list[Upgrade]:
    """Each is priced as if those before it were taken. The operations in `held` take part in none.

    Times are for that `share` of the example batch. Unless `for_speed`, no upgrade counts as a saving of time.
    """
    found = [*activation_upgrades(graph, noise, held, share, for_speed=for_speed)]
    found += weight_upgrades(graph, noise, held, for_speed=for_speed)
    whole = float_bytes(graph)

    def price(upgrade: Upgrade) -> float:
        cost = upgrade.time + upgrade.size / whole
        return cost / upgrade.noise if upgrade.noise else math.copysign(math.inf, cost)

    return sorted(found, key=price)


def weight_upgrades(graph: Graph, noise: Noise, held: Collection[str], *, for_speed: bool = False) -> Iterator[Upgrade]:
    """For each group of layers, to each of the back end's widths and then to float."""
    backend = _backend(graph)
    whole = float_time(graph, backend.costs) or 1.0
    for layers in _weight_groups(graph, held):
        operations = dict.fromkeys(layer.op for layer in layers)
        names, stored = tuple(op.name for op in operations), {layer.weight: layer for layer in layers}.values()
        quantizers = list(dict.fromkeys(filter(None, (layer.weight_quantizer for layer in layers))))
        left, before = sum(noise.get(quantizer, 0.0) for quantizer in quantizers), sum(map(weight_bytes, stored))
        narrowest = min((quantizer.format for quantizer in quantizers), key=lambda format: format.bits)
        if narrowest.bits >= 7:  # a kernel for packed weights rounds its input, and in float that goes too
            rounding = dict.fromkeys(layer.input.quantizer for layer in layers if mode_of(layer.op._choice) == "packed")
            left += sum(noise.get(quantizer, 0.0) for quantizer in rounding if quantizer)
        for bits in backend._weight_widths:
            wide = backend._widened(Scheme(narrowest), bits).weights
            if narrowest.bits < min(7, wide.bits):  # 7 bits are a kernel's limit
                # A layer of the group that is wider already stays so.
                after = sum(max(weight_bytes(layer), weight_bytes(layer, wide)) for layer in stored)
                removed = left * (1 - 4.0 ** (narrowest.bits - wide.bits))
                yield Upgrade(names, True, wide.bits, removed, 0.0, max(1.0, after - before))
                narrowest, before, left = wide, after, left - removed
        if backend._has_float:
            time = sum(_time_of_leaving_integers(op, saves=for_speed) for op in operations)
            yield Upgrade(names, True, FLOAT, left, time / whole, sum(map(float_weight_bytes, stored)) - before)


def activation_upgrades(
    graph: Graph, noise: Noise, held: Collection[str], share: float, *, for_speed: bool
) -> Iterator[Upgrade]:
    backend = _backend(graph)
    # Rounding by block, token or sample belongs to a kernel for packed weights.
    nodes = [node for node in input_quantizer_nodes(graph) if node._operator.format.granularity == "tensor"]
    whole, reached = float_time(graph, backend.costs, share) or 1.0, 0
    for bits in _activation_widths(backend):
        narrow = {node: node._operator.format.bits for node in nodes if node._operator.format.bits < bits}
        # Each bit quarters the noise.
        removed = {node: 4.0 ** (has - max(has, reached)) - 4.0 ** (has - bits) for node, has in narrow.items()}
        left = {node: noise.get(node._operator, 0.0) * part for node, part in removed.items()}
        for step in _ranked_groups(graph, left, held, share, saves=for_speed and bits == FLOAT):
            operations = [op for group in step.items for op in group]
            # Where weights alone cannot be quantized, they become float too.
            layers = (layer for op in operations for layer in layers_of(op) if layer.weight_quantizer)
            floats = (layer for layer in layers if bits == FLOAT and not _keeps_weights(layer))
            added = sum(float_weight_bytes(layer) - weight_bytes(layer) for layer in floats)
            yield Upgrade(tuple(op.name for op in operations), False, bits, step.gain, step.cost / whole, max(0, added))
        reached = bits


def upgraded(backend: Backend, op: Operation, scheme: Scheme | None, upgrade: Upgrade) -> Scheme | None:
    """The scheme of one of its operations afterwards. None stands for float."""
    if scheme is None or (upgrade.of_weights and upgrade.bits == FLOAT):
        return None
    if upgrade.of_weights:
        return dataclasses.replace(scheme, weights=backend._widened(Scheme(scheme.weights), upgrade.bits).weights)
    if scheme.activations and upgrade.bits < FLOAT:
        activations = dataclasses.replace(scheme.activations, bits=max(upgrade.bits, scheme.activations.bits))
        return dataclasses.replace(scheme, activations=activations)
    return Scheme(scheme.weights) if any(map(_keeps_weights, layers_of(op))) else None


def within(room: float, ranked: Iterable[Upgrade]) -> list[Upgrade]:
    """Those that fit into so many bytes, in their order."""
    taken = []
    for upgrade in ranked:
        if upgrade.size <= max(room, 0):
            taken.append(upgrade)
            room -= upgrade.size
    return taken


def offers(backend: Backend, scheme: str) -> bool:
    return scheme in (backend._scheme_names() or [scheme])


def _ranked_groups(
    graph: Graph, noise: Mapping[Operation, float], held: Collection[str], share: float, *, saves: bool
) -> Iterator[Step[Group]]:
    """A tensor's noise goes once its writer and all its readers are upgraded. Between unlike ones it is converted."""
    costs, terms, groups = _backend(graph).costs, list[Term[Group]](), dict[Group, None]()
    by_quantizer = defaultdict(list)
    for node in noise:
        by_quantizer[node.quantizer].append(node)
    for nodes in by_quantizer.values():
        ends = [end for node in nodes for end in _ends(node)]
        members = {tuple(map(graph.operations.__getitem__, op._choice.operations)): None for op in ends if op}
        free = [group for group in members if all(op.name not in held for op in group)]
        groups |= dict.fromkeys(free)
        conversion = sum(costs.conversion(node.output, share) for node in nodes)
        # Beside float, it is converted already, and is so no longer once all are float.
        fee, is_removable = 0.0 if saves and None in ends else conversion, len(free) == len(members)
        refund = conversion if saves and is_removable else 0.0
        if free:
            terms.append(Term(frozenset(free), fee, refund, noise[nodes[0]] * is_removable))

    def cost(group: Group) -> float:
        operations = [op for op in group if computes(op)]
        in_float = sum(costs.operation(op, None, "float", share) for op in operations if not (saves and is_added(op)))
        now = sum(operation_time(op, share) for op in operations)
        return (1 + _DOUBT) * in_float - now if saves else max(in_float - now, _DOUBT * in_float, 1.0)

    return ranked({group: cost(group) for group in sorted(groups)}, terms)


def _time_of_leaving_integers(op: Operation, *, saves: bool) -> float:
    """For one layer by itself, whose quantized ends must then be converted. One without such ends may gain time."""
    costs, choice = _backend(op.graph).costs, op._choice  # type: ignore[arg-type]
    read = (value for value, used in zip(op.inputs, choice.inputs, strict=True) if used and used.kind == "activation")
    converted = sum(map(costs.conversion, [*read, *[op.output] * choice.requantizes]))
    added = costs.operation(op, None, "float") - operation_time(op)
    return added if saves and not converted else converted + max(0.0, added)


def _ends(node: Operation) -> list[Operation | None]:
    """The operations that write and read a quantized tensor as such. None stands for one that takes it as float."""
    writer = node.inputs[0].producer
    readers = (
        op if op and (op._choice.kernel or _is_quantized_layer(op)) else None for op in readers_on_grid(node.output)
    )
    return [writer if writer and writer._choice.requantizes else None, *readers]


def _keeps_weights(layer: Layer) -> bool:
    """Whether its weights can stay quantized when its input is float."""
    weights, backend = layer.weight_quantizer, _backend(layer.op.graph)  # type: ignore[arg-type]
    if not weights or layer.is_helper or not offers(backend, name_of(alone := Scheme(weights.format))):
        return False
    return isinstance(fitted := backend._fit(layer, alone), Scheme) and not fitted.activations


def _is_quantized_layer(op: Operation) -> bool:
    return any(layer.weight_quantizer for layer in layers_of(op))


def _weight_groups(graph: Graph, held: Collection[str]) -> list[Sequence[Layer]]:
    """Layers that must agree: those that share a weight, and those that a runtime merges, as query, key and value."""
    groups: dict[object, list[Layer]] = {}
    leaders: dict[object, object] = {}
    for op, layers in quantized_layers(graph).items():
        is_merged = layers[0].kind == "linear" and _backend(graph)._merges_siblings
        fused = _backend(graph)._fused_set(layers[0])
        keys = [*(layer.weight for layer in layers), *[layers[0].input] * is_merged, fused]
        leader = next((leaders[key] for key in keys if key in leaders), op)
        leaders |= {key: leader for key in keys if key not in leaders}
        groups.setdefault(leader, []).extend(layers)
    return [layers for layers in groups.values() if all(layer.op.name not in held for layer in layers)]


def _activation_widths(backend: Backend) -> list[int]:
    offered = (bits for bits in (8, 16) if bits <= backend._most_bits and offers(backend, f"w8a{bits}"))
    return [*offered, *[FLOAT] * backend._has_float]


def _backend(graph: Graph) -> Backend:
    assert graph.plan is not None
    return graph.plan.backend
