"""Changing the channels of a tensor, and undoing that where they are read, so that the float result stays the same."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from fxq._support.deferred import transformed
from fxq.calibration.calibrator import fit_weight
from fxq.ir.layers import Layer, inserted_before, layer_of, layers_of, unquantized
from fxq.ir.plan import TransformKind
from fxq.ir.views import Operation, Owner, Variable
from fxq.passes.channels import Channels
from fxq.planning.insertion import quantize_bias
from fxq.rewrite.weights import size_of

_TYPES = {"scale": "mul", "shift": "sub", "rotation": "matmul"}


@dataclass(frozen=True)
class ChannelTransform:
    """What a pass proposes: one of `divisors`, `shifts`, `copies` and `rotation`.

    Attributes:
        writers: the operations whose constants take it up, and all that copies pass on their way to the readers.
            Without any, it becomes an operation before each quantizer.
        readers: the layers whose weights undo it. Without any, an operation after each quantizer does.
        nodes: the quantizer nodes in between.
        divisors: of the channels or, if they pass through several tensors, of each tensor's.
        shifts: what is subtracted from each channel.
        copies: for each new channel, the old one that it repeats.
        rotation: turns each row of a matrix.
        norms: for a reader, the weight of the norm before it. A rotation cannot pass that, so the reader takes it over.
    """

    writers: Sequence[Operation]
    readers: Sequence[Layer]
    nodes: Sequence[Operation] = ()
    divisors: Tensor | Mapping[Variable, Tensor] | None = None
    shifts: Tensor | None = None
    copies: Tensor | None = None
    rotation: Callable[[Tensor], Tensor] | None = None
    norms: Mapping[Layer, Variable] = field(default_factory=dict)

    def divisors_of(self, variable: Variable) -> Tensor:
        assert self.divisors is not None
        return self.divisors if isinstance(self.divisors, Tensor) else self.divisors[variable]

    def carried(self, variable: Variable, channels: Channels) -> Channels:
        """What becomes of a variable's statistics."""
        if self.copies is not None:
            return channels.picked(self.copies)
        return channels.mapped(self.divisors_of(variable)) if self.shifts is None else channels.mapped(1.0, self.shifts)


def must_fold(graph: Owner) -> bool:
    """Whether its file will hold only the model's own tensors, in their own shapes."""
    return graph._plan is not None and not graph._plan.backend._holds_graph


def apply_transform(transform: ChannelTransform, profiles: dict[Variable, Channels]) -> None:
    """Fit the quantizers to the new values, and record it in the plan. Their `profiles` are kept up to date."""
    layers = list(dict.fromkeys([*(layer for op in transform.writers for layer in layers_of(op)), *transform.readers]))
    if transform.shifts is not None:
        _shift(transform, transform.shifts)
    elif transform.copies is not None:
        _copy(transform, transform.copies)
    elif transform.rotation:
        _rotate(transform, transform.rotation)
    else:
        _scale(transform)
    for layer in layers if transform.shifts is None else ():
        fit_weight(layer, clip=False)
    for node in transform.nodes:
        profiles[node.output] = channels = transform.carried(node.output, profiles[node.output])
        node._operator.set_range(channels.lows.amin(), channels.highs.amax())


def insert(
    kind: TransformKind, operand: Tensor, side: Literal["before", "after"], op: Operation, layer: Layer
) -> Operation:
    """Put an operation beside `op`, for what `layer` cannot fold. A vector is laid along the channels."""
    type = _TYPES[kind]
    operand = operand if kind == "rotation" else _along(layer.channel_axis, operand)
    if side == "before":
        inserted = op.graph.insert_before(op, 0, type, [operand], name=f"channel_{kind}")
    else:
        inserted = op.graph.insert_after(op.output, type, [operand], name=f"channel_{kind}")
    inserted._origin["module"] = layer.op.module
    inserted._record(kind, side)
    return inserted


def prepend(kind: Literal["scale", "shift"], vector: Tensor, node: Operation, layer: Layer) -> None:
    """Scale or shift what a quantizer reads. However often that is done, it costs one subtraction and one product."""
    steps = inserted_before(node.output)
    if kind == "shift" and (scaling := steps.get("mul")):
        vector, node = vector / scaling["other"].value.flatten(), scaling
    if (step := steps.get(_TYPES[kind])) is None:
        insert(kind, vector, "before", node, layer)
    else:
        earlier, vector = step["other"].value, _along(layer.channel_axis, vector)
        step["other"].value = earlier * vector if kind == "scale" else earlier + vector


def _scale(transform: ChannelTransform) -> None:
    for layer in transform.readers:
        if not layer.weight.sole_consumer:
            untie(layer)
        weight, divisors = layer.weight.value, transform.divisors_of(layer.input)
        by_output = divisors.view(layer.groups, 1, -1).expand(-1, len(weight) // layer.groups, -1).flatten(0, 1)
        _replace(layer.weight, _times(weight, by_output.view(*weight.shape[:2], *[1] * (weight.dim() - 2))))
        layer.op._record("scale")
    for op in transform.writers:
        _divide_output(op, transform.divisors_of(op.output))._record("scale")
    for node in transform.nodes:
        if not transform.writers:
            prepend("scale", 1 / transform.divisors_of(node.output), node, transform.readers[0])
        elif not transform.readers:
            insert("scale", transform.divisors_of(node.output), "after", node, layers_of(transform.writers[0])[0])


def _divide_output(op: Operation, divisors: Tensor) -> Operation:
    """Of a layer, a norm, a product with a vector, or a ReLU6. Returns the operation that then stands in its place."""
    if layer := layer_of(op):
        _replace(layer.weight, _times(layer.weight.value, _along(-len(layer.weight.shape), 1 / divisors)))
        if layer.bias:
            layer.bias.value = layer.bias.value * (1 / divisors)
        if quantizer := layer.bias_quantizer:
            quantizer.correction = quantizer.correction * (1 / divisors)
    elif op.type == "clamp":  # each channel gets a bound of its own
        bounds = op["max"] / divisors
        bounded = op.graph.add_operation("clamp", [op["self"], torch.zeros_like(bounds), bounds], name=op.name)
        bounded._origin.update({"module": op.module, "source": op.source})
        op.graph.replace(op.output, bounded.output)
        op.graph.remove(op)
        return bounded
    else:
        for vector in (variable for variable in op.inputs if variable.is_parameter):
            vector.value = vector.value * (1 / divisors).view(vector.shape)
    return op


def _times(weight: Tensor, factors: Tensor) -> Tensor:
    """A deferred matrix stays so. Its factors are alike for all rows, or for all columns."""
    if weight.dim() != 2:
        return weight * factors
    axis = int(factors.shape[1] == 1)
    return transformed(weight, factors.narrow(axis, 0, 1).mul, axis)


def untie(layer: Layer) -> None:
    """Give `layer` a weight of its own, to be replaced. The table that it leaves is free of its kernel's limits."""
    tables = [table for table in layer.tied if table.kind == "embedding" and table.weight_quantizer]
    layer.op["weight"].producer.set_input(0, layer.op.graph._store(f"{layer.name}.weight", layer.weight.value.detach()))
    for table in tables:
        table.op._origin["parted_from"], table.weight_quantizer.paired = layer.op.name, False  # type: ignore[union-attr]
        fit_weight(table, clip=False)


def _shift(transform: ChannelTransform, shifts: Tensor) -> None:
    for op in transform.writers:
        bias = unquantized(op["bias"])
        bias.value = bias.value - shifts
        op._record("shift")
    for node in () if transform.writers else transform.nodes:
        prepend("shift", shifts, node, transform.readers[0])
    for layer in transform.readers:
        if layer.bias is None:
            zeros = layer.op.graph.add_constant(f"{layer.name}.bias", shifts.new_zeros(layer.channels))
            quantize_bias(layer, zeros, layer.op._choice.bias_bits)
        weight = layer.weight.value
        lost = (weight.flatten(2).sum(2) if weight.dim() > 2 else weight) @ shifts
        layer.bias.value = layer.bias.value + lost  # type: ignore[union-attr]
        layer.op._record("shift")


def _copy(transform: ChannelTransform, sources: Tensor) -> None:
    writers = [layer for op in transform.writers for layer in layers_of(op)]
    values = {tensor: tensor.value[sources] for layer in writers for tensor in (layer.weight, layer.bias) if tensor}
    shares = sources.bincount()[sources]
    values |= {layer.weight: layer.weight.value[:, sources] / shares for layer in transform.readers}
    # A reshape spells its width out, so it reads that from its input until the layers have the new one.
    widths = {op: size_of(op["self"], -1) for op in transform.writers if op.type == "reshape"}
    for op, width in widths.items():
        op._set_arguments({"shape": [*op["shape"][:-1], width]})
    (graph := writers[0].op.graph)._assign(values)
    for op in widths:
        op._set_arguments({"shape": [*op["shape"][:-1], len(sources)]})
    graph._erase_unused(widths.values())
    for layer in (*writers, *transform.readers):
        layer.weight_quantizer.resize(layer.weight.value)  # type: ignore[union-attr]
        layer.op._record("copies")
        if layer in writers and (biases := layer.bias_quantizer):
            biases.correction = biases.correction[sources]


def _rotate(transform: ChannelTransform, turn: Callable[[Tensor], Tensor]) -> None:
    writers = [layer for op in transform.writers for layer in layers_of(op)]
    tables = {layer.weight for layer in writers if layer.kind == "embedding"}
    for table in tables:
        _replace(table, transformed(table.value, turn))
    for layer in (layer for layer in writers if layer.weight not in tables):
        _replace(layer.weight, transformed(layer.weight.value, lambda weight: turn(weight.T).T, axis=1))
        if layer.bias:
            layer.bias.value = turn(layer.bias.value[None])[0]
    for layer in transform.readers:
        norm = transform.norms.get(layer)
        gains = norm.value.detach() if norm else torch.ones(layer.weight.shape[1], device=layer.op.graph.device)
        if layer.weight in tables:  # a tied table stays one, so the norm's weight becomes a matrix before it
            first = node if (node := layer.input.producer) and node.quantizer else layer.op
            insert("rotation", turn(turn(gains.diag()).T), "before", first, layer)
        else:
            _replace(layer.weight, transformed(layer.weight.value, lambda rows, gains=gains: turn(rows * gains)))  # type: ignore[misc]
    for norm in set(transform.norms.values()):
        norm.value = torch.ones_like(norm.value)
    for layer in (*writers, *transform.readers):
        layer.op._record("rotation")


def _replace(weight: Variable, values: Tensor) -> None:
    """Setting its value would copy them."""
    weight.graph._assign({weight: values})


def _along(axis: int, vector: Tensor) -> Tensor:
    """`axis` counts from the end."""
    return vector.view(-1, *[1] * (-1 - axis))
