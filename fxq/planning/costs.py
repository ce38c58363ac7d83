"""Roughly what a graph costs to run, in the time of one product in float."""

from collections.abc import Iterable

from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, layer_of, unquantized
from fxq.ir.plan import Plan
from fxq.ir.views import Operation, passes_scale
from fxq.planning.backend import Backend
from fxq.planning.size_only import SIZE_ONLY
from fxq.planning.work import CONVERSION, FLOAT_VALUE, USUAL_COST, products, size, work_in_float

_COST_ON_PIXELS = 1.5  # a convolution of three channels leaves an integer kernel's vectors nearly empty


def cost_in_float(layers: Iterable[Layer]) -> int:
    """Of time, and of reading the weights."""
    return sum(products(own) + FLOAT_VALUE * sum(map(size, (own.input, own.op.output, own.weight))) for own in layers)


def expected_costs(graph: Graph, plan: Plan[Backend]) -> tuple[float, float]:
    """Of the graph as planned, and of its model in float."""
    planned = in_float = 0.0
    costs: dict[str | None, float] = {kernel.name: kernel.cost for kernel in plan.backend.kernels}
    for op in graph.operations.values():
        if op.quantizer and not op.inputs[0].is_constant:
            is_fused = (writer := op.inputs[0].producer) and not writer.quantizer and plan[writer].requantizes
            float_readers = sum(not (own.quantizer or plan[own].kernel) for own in op.output.consumers)
            planned += CONVERSION * size(op.output) * (float_readers + (not is_fused))
        elif not op.quantizer and _computes(op):
            kernel, work, layer = plan[op].kernel, work_in_float(op), layer_of(op)
            cost = (
                _COST_ON_PIXELS if layer and layer.reads_pixels and layer.groups == 1 else costs.get(kernel, USUAL_COST)
            )
            planned += cost * work if kernel else work
            in_float += 0 if _is_free_in_float(op) else work
    return planned, in_float


def float_regions(graph: Graph, plan: Plan[Backend]) -> list[tuple[list[Operation], bool]]:
    """The connected sets of operations that run in float, each with whether it lies between two quantizers."""
    regions: dict[Operation, list[Operation]] = {}
    for op in graph.operations.values():
        if not op.quantizer and _holds_floats(op) and not plan[op].kernel and plan[op].reason != SIZE_ONLY:
            parents = {id(regions[parent]): regions[parent] for parent in op.parents if parent in regions}
            joined = max(parents.values(), key=len, default=[])
            for other in ([op], *(own for own in parents.values() if own is not joined)):
                joined += other
                regions |= dict.fromkeys(other, joined)
    return [
        (sorted(filter(_computes, own)), _is_round_trip(own))
        for own in {id(own): own for own in regions.values()}.values()
        if any(map(_computes, own))
    ]


def _is_free_in_float(op: Operation) -> bool:
    """What fxq added, and the product that SiLU or hard-swish was split into."""
    if op._is_helper or op._inserted:
        return True
    gates = (unquantized(own).producer for own in op.inputs if op.type == "mul")
    return any(own and own.type in ("sigmoid", "clamp") for own in gates)


def _is_round_trip(region: list[Operation]) -> bool:
    reads = any(own.quantizer and not unquantized(own).is_constant for op in region for own in op.inputs)
    return reads and any(child.quantizer for op in region for child in op.children)


def _holds_floats(op: Operation) -> bool:
    return op.output.is_tensor and op.output.dtype.is_floating_point and not op.output.is_constant


def _computes(op: Operation) -> bool:
    return _holds_floats(op) and (not passes_scale(op) or op.type.startswith("max_pool"))
