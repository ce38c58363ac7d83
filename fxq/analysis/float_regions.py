"""What a plan leaves in float."""

from fxq.ir.graph import Graph
from fxq.ir.layers import unquantized
from fxq.ir.plan import Plan
from fxq.ir.views import Operation, passes_scale
from fxq.planning.backend import Backend
from fxq.planning.size_only import SIZE_ONLY


def float_regions(graph: Graph, plan: Plan[Backend]) -> list[tuple[list[Operation], bool]]:
    """The connected sets of operations that run in float, each with whether it lies between two quantizers."""
    regions: dict[Operation, list[Operation]] = {}
    for op in graph.operations.values():
        if not op.quantizer and _holds_floats(op) and not plan[op].kernel and plan[op].reason != SIZE_ONLY:
            parents = {id(regions[parent]): regions[parent] for parent in op.parents if parent in regions}
            joined = max(parents.values(), key=len, default=[])
            for other in ([op], *(region for region in parents.values() if region is not joined)):
                joined += other
                regions |= dict.fromkeys(other, joined)
    return [
        (sorted(filter(_computes, region)), _is_round_trip(region))
        for region in {id(region): region for region in regions.values()}.values()
        if any(map(_computes, region))
    ]


def _is_round_trip(region: list[Operation]) -> bool:
    reads = any(value.quantizer and not unquantized(value).is_constant for op in region for value in op.inputs)
    return reads and any(child.quantizer for op in region for child in op.children)


def _holds_floats(op: Operation) -> bool:
    return op.output.is_tensor and op.output.dtype.is_floating_point and not op.output.is_constant


def _computes(op: Operation) -> bool:
    return _holds_floats(op) and (not passes_scale(op) or op.type.startswith("max_pool"))
