"""Cutting a graph into blocks, such as residual blocks, that can be worked on one at a time."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from fxq.execution.executor import is_stored, steps_of
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, layers_of
from fxq.ir.views import Operation, Variable

_MOST_LAYERS = 8  # where long skip connections leave no narrow place to cut


@dataclass
class Block:
    """Consecutive steps. `outputs` are the float values that its quantized layers shape and that are read later."""

    steps: list[Operation] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    outputs: list[Variable] = field(default_factory=list)


def blocks_of(graph: Graph) -> list[Block]:
    """Cuts fall before a quantized input, where only one value that a layer has shaped is still to be read."""
    blocks, stored = [Block()], list[Operation]()
    unread: dict[Variable, set[Operation]] = {}
    for op in steps_of(graph):
        if is_stored(op):  # a weight's quantizer goes with its layer
            stored.append(op)
            continue
        block, layers, is_late = blocks[-1], layers_of(op), any(variable in unread for variable in op.inputs)
        may_start = is_late and (op.quantizer or layers)
        if may_start and block.layers and (len(unread) == 1 or len(block.layers) >= _MOST_LAYERS):
            block.outputs = _comparable(unread)
            blocks.append(block := Block())
        block.steps += [*stored, op]
        block.layers += (quantized := [layer for layer in layers if layer.weight_quantizer])
        stored.clear()
        if is_late or quantized:
            unread |= {out: set(out.consumers) for out in op.outputs if out.is_tensor and out.dtype.is_floating_point}
        unread = {value: readers - {op} for value, readers in unread.items() if readers - {op} or value.is_output}
    blocks[-1].outputs = _comparable(unread)
    return blocks


def _comparable(variables: Iterable[Variable]) -> list[Variable]:
    """A size that depends on data may differ between the float and the quantized model."""
    return [variable for variable in variables if None not in variable.shape]
