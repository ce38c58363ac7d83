"""Which layers are quantized, and to what."""

import math
from collections import defaultdict

from fxq.capture.ends import Ends
from fxq.errors import FxqError
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.ir.views import Operation
from fxq.planning.backend import Backend, Schemes
from fxq.planning.fixed_matrices import FIXED_MATRIX, fixed_matrices
from fxq.planning.schemes import Scheme, widths
from fxq.planning.size_only import SIZE_ONLY, size_only_operations

# A table of positions or token types touches every token and saves next to nothing.
_SMALLEST_TABLE_SHARE = 0.01


def select_schemes(
    graph: Graph, backend: Backend, scheme: Scheme, overridden: Schemes, ends: Ends
) -> tuple[dict[Layer, Scheme], dict[str, str]]:
    """The scheme of each layer to quantize and, by name, the reason for each operation that stays float."""
    layers = all_layers(graph)
    total = sum(math.prod(weight.shape) for weight in {layer.weight for layer in layers})
    size_only = size_only_operations(graph) if backend._prefers_integers else set()
    fixed = fixed_matrices(graph) - overridden.keys() if backend._has_float else set()
    smallest_table = 0 if backend._prefers_integers else _SMALLEST_TABLE_SHARE * total
    fixed = fixed if any(layer.op not in fixed for layer in layers) else set()
    edges = _edge_operations(graph, layers, ends)
    at_edge = backend._widened(scheme, scheme.edge_bits)
    schemes, reasons = {}, {op.name: "overridden" for op, choice in overridden.items() if choice is None}
    for layer in layers:
        is_table = layer.kind == "embedding"
        chosen = overridden.get(layer.op, at_edge if is_table or layer.is_helper or layer.op in edges else scheme)
        if chosen is None:
            continue
        # Indices are never quantized, and a recurrent layer computes in float.
        fitted = backend._fit(layer, Scheme(chosen.weights) if is_table or layer.kind == "recurrent" else chosen)
        if isinstance(fitted, str):
            reasons[layer.op.name] = fitted
        elif layer.op in size_only:
            reasons[layer.op.name] = SIZE_ONLY
        elif layer.op in fixed:
            reasons[layer.op.name] = FIXED_MATRIX
        elif not layer.weight.is_parameter:
            reasons[layer.op.name] = "its weight is computed from much smaller ones"
        elif is_table and layer.op not in overridden and math.prod(layer.weight.shape) < smallest_table:
            reasons[layer.op.name] = "a table of under 1% of the weights"
        else:
            schemes[layer] = fitted
    _align_fused(layers, backend, overridden, schemes, reasons)
    if not schemes:
        why = "; ".join(dict.fromkeys(reasons[layer.op.name] for layer in layers))
        cause = f"every layer stays float ({why})" if layers else "it runs no convolution, linear or embedding layer"
        way_out = "Change the overrides or the target" if layers else "Check that this is the model you meant"
        raise FxqError(f"There is nothing to quantize in {graph.name}: {cause}. {way_out}.")
    return schemes, reasons


def _align_fused(
    layers: list[Layer], backend: Backend, overridden: Schemes, schemes: dict[Layer, Scheme], reasons: dict[str, str]
) -> None:
    """Layers that the runtime fuses follow the widest that is overridden, or else the widest of all."""

    def width(layer: Layer) -> list[float]:
        return [*widths(schemes[layer]), math.inf] if layer in schemes else [math.inf]

    sets = defaultdict(list)
    for layer in layers:
        sets[backend._fused_set(layer)].append(layer)
    for members in (members for members in sets.values() if len(members) > 1):
        leader = max([layer for layer in members if layer.op in overridden] or members, key=width)
        for layer in members:
            fitted = backend._fit(layer, schemes[leader]) if leader in schemes else None
            if isinstance(fitted, Scheme):
                schemes[layer] = fitted
                reasons.pop(layer.op.name, None)
            elif schemes.pop(layer, None):
                reasons[layer.op.name] = fitted or f"the target fuses it with {leader.name}"


def _edge_operations(graph: Graph, layers: list[Layer], ends: Ends) -> set[Operation]:
    """The first layer, and each from which no other follows."""
    weighted = dict.fromkeys(layer.op for layer in layers if layer.kind != "embedding" and not layer.is_helper)
    followed: set[Operation] = set()
    for op in reversed(list(graph.operations.values())):
        if op in weighted or op in followed:
            followed.update(op.parents)
    return {*list(weighted)[: ends.first], *(op for op in weighted if ends.last and op not in followed)}
