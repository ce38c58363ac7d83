"""Finding the tensors that must scale a channel alike, if the float result is to stay the same.

A positive factor on a channel passes unchanged through ReLU, pooling, concatenation, residual additions and gates.
"""

import itertools
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fxq.calibration.discarded import gate_factor, gate_of
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, layer_of, unquantized
from fxq.ir.views import Operation, Variable, passes_scale
from fxq.numerics.quantizers import ActivationQuantizer
from fxq.passes.channels import is_private

_SPATIAL = ("max_pool", "avg_pool", "adaptive_avg_pool", "upsample_")


@dataclass
class Group:
    """Some channels, from the layers that write them to those that read them.

    Attributes:
        axes: for each tensor on the way, the axis that holds its channels.
        channels: for each, which of the group's `size` channels those are.
        norms: products with a float vector, which undo a factor as `readers` do, and the tensor that each reads.
    """

    axes: dict[Variable, int] = field(default_factory=dict)
    channels: dict[Variable, Tensor] = field(default_factory=dict)
    size: int = 0
    writers: list[Layer] = field(default_factory=list)
    readers: list[Layer] = field(default_factory=list)
    norms: dict[Operation, Variable] = field(default_factory=dict)

    def producers(self) -> list[Operation]:
        return [variable.producer for variable in self.axes if variable.producer]

    def nodes(self) -> list[Operation]:
        return [op for op in self.producers() if isinstance(op.quantizer, ActivationQuantizer)]


@dataclass(frozen=True)
class Gate:
    """A product that joins two groups. `factor` scales its gate by the divisors of `source` over `result`'s."""

    factor: Operation
    source: Variable
    result: Variable

    @property
    def node(self) -> Operation | None:
        reader = self.factor.output.sole_consumer
        return reader if reader and reader.quantizer else None


def gates_of(graph: Graph) -> list[Gate]:
    products = ((op, factor) for op in graph.operations.values() if (factor := gate_factor(op)))
    return [
        Gate(factor, next(v for v in op.inputs if unquantized(v) != factor.output), op.output)
        for op, factor in products
    ]


def closed_groups(graph: Graph) -> list[Group]:
    """Those that nothing reads which a factor would change."""
    flow = _Flow()
    for op in graph.operations.values():
        flow.visit(op)
    flow.leaks += [variable for variable in graph.outputs.values() if variable in flow.axes]
    groups: dict[object, Group] = {}
    for variable, axis in flow.axes.items():
        groups.setdefault(flow.tensors.find(variable), Group()).axes[variable] = axis
    for variable in flow.leaks:
        groups.pop(flow.tensors.find(variable), None)
    for group in groups.values():
        numbers: dict[object, int] = {}
        for variable in group.axes:
            indices = [numbers.setdefault(flow.channels.find(label), len(numbers)) for label in flow.labels[variable]]
            group.channels[variable] = torch.tensor(indices, device=graph.device)
            group.writers += filter(None, [layer_of(variable.producer)])
            group.readers += filter(None, map(layer_of, variable.consumers))
            group.norms |= {op: variable for op in variable.consumers if _is_norm(op, variable, group.axes[variable])}
        group.size = len(numbers)
    return [group for group in groups.values() if group.readers]


class _Partition:
    def __init__(self) -> None:
        self._parents: dict[object, object] = {}

    def find(self, item: object) -> object:
        while item in self._parents:
            item = self._parents[item]
        return item

    def join(self, one: object, other: object) -> None:
        if (first := self.find(one)) != (second := self.find(other)):
            self._parents[second] = first


class _Flow:
    """Labels each channel that a layer writes, and follows the labels downstream."""

    def __init__(self) -> None:
        self.axes: dict[Variable, int] = {}
        self.labels: dict[Variable, list[int]] = {}
        self.leaks: list[Variable] = []
        self.tensors, self.channels, self._fresh = _Partition(), _Partition(), itertools.count()

    def visit(self, op: Operation) -> None:
        labelled = [variable for variable in op.inputs if variable in self.axes]
        if (layer := layer_of(op)) and layer.kind != "conv_transpose" and is_private(layer):
            may_read = layer.weight_quantizer is not None or layer.is_helper
            self.leaks += [
                v for v in labelled if not (may_read and v == layer.input and self.axes[v] == layer.channel_axis)
            ]
            self.axes[op.output], self.labels[op.output] = (
                layer.channel_axis,
                list(itertools.islice(self._fresh, layer.channels)),
            )
        elif factor := gate_factor(op):  # it takes up the factors on both sides
            axis = 1 - len(op.output.shape)
            self.leaks += [v for v in labelled if self.axes[v] != axis or unquantized(v) == factor.output]
            self.axes[op.output], self.labels[op.output] = axis, list(itertools.islice(self._fresh, op.output.shape[1]))
        elif labelled and not _is_norm(op, labelled[0], self.axes[labelled[0]]):
            carried = self._carry(op, labelled)
            self.leaks += [variable for variable in labelled if variable not in carried]
            for one, other in itertools.product(carried, op.outputs):
                self.tensors.join(one, other)

    def _carry(self, op: Operation, labelled: list[Variable]) -> list[Variable]:
        """Label the outputs, if a factor passes. Returns the inputs that it passes from."""
        first, axis = labelled[0], self.axes[labelled[0]]
        tensors = [variable for variable in op.inputs if variable.is_tensor]
        is_whole = labelled == tensors and all(self.axes[variable] == axis for variable in labelled)
        along = (
            op.type in ("cat", "chunk", "split", "split_with_sizes")
            and op["dim"] % len(first.shape) - len(first.shape) == axis
        )
        if op.type == "mul" and (gate := gate_of(op)):
            first = next(factor for factor in op.inputs if factor != gate)
            if first not in self.axes or first.shape != op.output.shape:
                return []
            labelled, axis, labels = [first], self.axes[first], self.labels[first]
        elif op.type == "add" and is_whole and len(labelled) == 2 and labelled[0].shape == labelled[1].shape:
            for pair in zip(labels := self.labels[first], self.labels[labelled[1]], strict=True):
                self.channels.join(*pair)
        elif op.type == "slice" and is_whole and len(op.inputs) == 1:
            is_along = op["dim"] % len(first.shape) - len(first.shape) == axis
            labels = self.labels[first][slice(op["start"], op["end"], op["step"]) if is_along else slice(None)]
        elif along and is_whole:
            labels = [label for variable in labelled for label in self.labels[variable]]
        elif is_whole and len(labelled) == 1 and _flattens_pooled(op) and axis == 1 - len(first.shape):
            labels, axis = self.labels[first], -1
        elif is_whole and len(labelled) == 1 and _passes(op, -1 - axis):
            labels = self.labels[first]
        else:
            return []
        remaining = iter(labels)
        for output in op.outputs:
            self.axes[output], self.labels[output] = axis, list(itertools.islice(remaining, output.shape[axis]))
        return labelled


def _is_norm(op: Operation, x: Variable, axis: int) -> bool:
    """Whether it multiplies `x` by a private vector along that axis, as an unfolded batch norm does."""
    if op.type != "mul" or op["self"] != x or not isinstance(gains := op["other"], Variable):
        return False
    along = (x.shape[axis], *[1] * (-1 - axis))
    return gains.is_parameter and gains.sole_consumer == op and gains.shape in (along, (1, *along))


def _passes(op: Operation, spatial: int) -> bool:
    return (
        op.type in ("quantize", "relu", "leaky_relu")
        or (op.type == "clamp" and len(op.inputs) == 1 and op["min"] == 0 and op["max"] != 1)  # that is a gate
        or (op.type == "pad" and passes_scale(op) and len(op["pad"]) <= 2 * spatial)
        or (op.type.startswith(_SPATIAL) and op.type.endswith(f"{spatial}d"))
    )


def _flattens_pooled(op: Operation) -> bool:
    """After global pooling, the spatial sizes are 1 for every input."""
    if op.type not in ("flatten", "reshape") or op.output.shape != op.inputs[0].shape[:2]:
        return False
    producer = op.inputs[0].producer
    while producer and producer.quantizer:
        producer = producer.inputs[0].producer
    return (
        producer is not None and producer.type.startswith("adaptive_avg_pool") and set(producer["output_size"]) == {1}
    )
