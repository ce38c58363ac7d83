"""Refusing, before calibration, what a chip without float cannot run."""

from collections.abc import Collection

from fxq.errors import FxqError, some
from fxq.ir.graph import Graph
from fxq.ir.queries import locate
from fxq.ir.views import Operation
from fxq.targets.target import Target


def computes_floats(op: Operation) -> bool:
    return any(own.is_tensor and own.dtype.is_floating_point for own in (*op.inputs, *op.outputs))


def refuse_float(graph: Graph, target: Target, unplaced: Collection[Operation], *, for_training: bool) -> None:
    """`unplaced` are the operations that the runtime never computes."""
    lacking = [
        op
        for op in graph.operations.values()
        if not (op.quantizer or op in unplaced or op._choice.kernel) and op.output.is_tensor
        and (computes_floats(op) or not target._runtime.takes_indices(op))
    ]  # fmt: skip
    # What follows a float operation may be float only for that reason.
    if not (causes := [op for op in lacking if set(op.parents).isdisjoint(lacking)]):
        return
    first, others = causes[0], sorted({op.type for op in causes} - {causes[0].type})
    raise FxqError(
        f"The target {target.name!r} computes only integers, and cannot run {locate(first)}: {first._choice.reason}. "
        + f"Nor can it run {some(others)}. " * bool(others)
        + "`quantize` respells some operators, which `prepare_qat` cannot. " * for_training
        + "Use other operators there, quantize the parts around it with submodules=[...], or use a target that has "
        "float, such as 'qnn'."
    )
