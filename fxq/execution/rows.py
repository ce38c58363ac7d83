"""Inputs whose rows are not samples, such as the nodes of a graph or the points of a cloud."""

from fxq.ir.graph import Graph
from fxq.ir.operators import PASSING
from fxq.ir.views import Operation, Variable

_MOVING = PASSING | {"cat", "clone", "contiguous", "expand", "expand_as", "repeat", "stack", "to", "unbind"}
_ALONG_AN_AXIS = ("gather", "index_add", "index_select", "scatter", "scatter_add", "scatter_reduce")


def refers_to_rows(graph: Graph) -> bool:
    """Whether an input holds numbers of rows, as a list of edges does. Its batches then cannot be cut."""
    numbers = {variable for variable in graph.inputs.values() if not variable.dtype.is_floating_point}
    for op in graph.operations.values():
        if op.type in _MOVING and op.inputs and op.inputs[0] in numbers:
            numbers.update(op.outputs)
        elif _row_index(op) in numbers and not op.inputs[0].is_constant:
            return True
    return False


def _row_index(op: Operation) -> Variable | None:
    if op.type in ("index", "index_put"):
        return op["indices"][0]
    return op["index"] if op.type in _ALONG_AN_AXIS and op["dim"] in (0, -len(op.inputs[0].shape)) else None
