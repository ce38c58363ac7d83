"""Where values can stay integers: between a convolution that writes them and a layer that reads them."""

from collections.abc import Collection, Mapping

from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, layer_of, layers_of
from fxq.ir.views import Operation, Variable, passes_scale
from fxq.planning.backend import Backend, Schemes
from fxq.planning.schemes import Scheme


def integer_region(graph: Graph, backend: Backend, schemes: Schemes, possible: Collection[Operation]) -> set[Operation]:
    """The operations that would read and write integers, if those in `possible` had kernels too.

    `schemes` holds those of the quantized layers, and None for what must stay float.
    """
    layers = {op for op, scheme in schemes.items() if is_int8(scheme) and layers_of(op) and not op._is_helper}
    operations, kernels = list(graph.operations.values()), backend._quantized_kernels
    plain = {type for kernel in kernels for type in kernel.fuses}
    integers, flowing = set[Variable](), set[Operation]()
    for op in operations:
        read = [value for value in op.inputs if value.is_tensor and (op not in possible or not value.is_constant)]
        if op in layers:
            if ((layer := layer_of(op)) and layer.kind == "conv") or op in possible:
                integers.add(op.output)
        elif read and integers.issuperset(read) and schemes.get(op, True):
            has_kernel = any(kernel.output == "quantized" and any(kernel.pattern._spans(op)) for kernel in kernels)
            if op in possible or passes_scale(op) or op.type in plain or (has_kernel and not layers_of(op)):
                integers.update(op.outputs)
                flowing.add(op)
    wanted, region = set[Variable](), set[Operation]()
    for op in reversed(operations):
        if op in layers or (op in flowing and not wanted.isdisjoint(op.outputs)):
            wanted.update(op.inputs)
            region.add(op)
    return region


def stranded_helpers(
    graph: Graph, backend: Backend, layers: Mapping[Layer, Scheme], overridden: Schemes
) -> list[Layer]:
    """The layers that a rewrite added to stay on integers, and whose neighbours have since become float."""
    if not (helpers := {op for op in graph.operations.values() if op._is_helper}):
        return []
    gates = {op.parents[0] for op in helpers if op.type == "mul"}
    schemes = {**overridden, **{layer.op: scheme for layer, scheme in layers.items()}}
    inside = integer_region(graph, backend, schemes, helpers | gates)
    return [layer for layer in layers if layer.is_helper and layer.op not in inside]


def is_int8(scheme: Scheme | None) -> bool:
    if scheme is None or scheme.activations is None or scheme.dynamic or scheme.activations.element.integer_bits != 8:
        return False
    return scheme.weights.bits <= 8 and scheme.weights.symmetric and scheme.weights.granularity == "channel"
