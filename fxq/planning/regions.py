"""Where an integer form pays: between a convolution that writes integers and a layer that reads them.

There it saves a round trip to float. Anywhere else the trip is made anyway, and the float operator is the faster.
"""

from collections.abc import Collection, Mapping

from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, layer_of
from fxq.ir.views import Operation, Variable, passes_scale
from fxq.planning.respelling import taken_by_own_kernels
from fxq.planning.schemes import Scheme
from fxq.rewrite.engine import apply_rule
from fxq.rewrite.pattern import Captures, Rule
from fxq.targets.target import Target

_MOVING_AXES = (
    "flatten",
    "linear",
    "matmul",
    "permute",
    "reshape",
    "select",
    "squeeze",
    "transpose",
    "unflatten",
    "unsqueeze",
)


def respell_for_integers(
    graph: Graph, target: Target, schemes: Mapping[Layer, Scheme], overridden: Collection[Operation]
) -> bool:
    """Returns whether anything changed. What the user overrode, or has a kernel for, stays as it is."""
    forms: dict[Operation, tuple[Rule, Captures]] = {}
    taken = taken_by_own_kernels(graph, target)
    for rule in target._runtime.integer_forms(target):
        forms |= {found["op"]: (rule, found) for found in rule.pattern.search(graph)}
    images = _images(graph)
    forms = {op: form for op, form in forms.items() if op not in overridden and op not in taken and op.output in images}
    inside = _integer_region(graph, target, schemes, overridden, {*forms, *taken}) if forms else set()
    chosen = [op for op in graph.operations.values() if op in forms and op in inside]
    for op in chosen:
        rule = forms[op][0]
        if captures := next(rule.pattern._matches(op, {}), None):  # afresh, since an earlier form may be its input
            apply_rule(rule, op, captures)
    return bool(chosen)


def stranded_helpers(
    graph: Graph, target: Target, schemes: Mapping[Layer, Scheme], overridden: Mapping[Operation, Scheme | None]
) -> list[Layer]:
    """Those whose neighbours have since been raised to float."""
    helpers = {op for op in graph.operations.values() if op._is_helper}
    gates = {op.parents[0] for op in helpers if op.type == "mul"}
    kept_float = {op for op, choice in overridden.items() if choice is None}
    inside = _integer_region(graph, target, schemes, kept_float, helpers | gates) if helpers else set()
    return [layer for layer in schemes if layer.is_helper and layer.op not in inside]


def _integer_region(
    graph: Graph,
    target: Target,
    schemes: Mapping[Layer, Scheme],
    kept_float: Collection[Operation],
    possible: Collection[Operation],
) -> set[Operation]:
    """The operations that would read and write integers, if those in `possible` had kernels too."""
    layers = {layer.op: layer for layer, scheme in schemes.items() if _is_int8(scheme) and not layer.is_helper}
    operations, plain = list(graph.operations.values()), (*target.integer_operators, *target.fused_activations)
    integers, flowing = set[Variable](), set[Operation]()
    for op in operations:
        read = [own for own in op.inputs if own.is_tensor and (op not in possible or not own.is_constant)]
        if op in layers:
            if layers[op].kind == "conv" or op in possible:
                integers.add(op.output)
        elif (
            op not in kept_float
            and (op in possible or passes_scale(op) or op.type in plain)
            and read
            and integers.issuperset(read)
        ):
            integers.update(op.outputs)
            flowing.add(op)
    wanted, region = set[Variable](), set[Operation]()
    for op in reversed(operations):
        if op in layers or (op in flowing and not wanted.isdisjoint(op.outputs)):
            wanted.update(op.inputs)
            region.add(op)
    return region


def _images(graph: Graph) -> set[Variable]:
    """What derives from a convolution and still has its channels on axis 1, where their number is fixed."""
    found = set[Variable]()
    for op in graph.operations.values():
        if (layer := layer_of(op)) and layer.kind != "linear":
            found.update([op.output] * (len(op.output.shape) + layer.channel_axis == 1))
        elif not found.isdisjoint(op.inputs) and op.type not in _MOVING_AXES:
            found.update(op.outputs)
    return found


def _is_int8(scheme: Scheme) -> bool:
    weights, activations = scheme.weights, scheme.activations
    is_static = activations is not None and not scheme.dynamic and activations.element.integer_bits == 8
    return is_static and weights.bits <= 8 and weights.symmetric and weights.granularity == "channel"
