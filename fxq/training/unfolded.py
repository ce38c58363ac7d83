"""The quantizers of a calibrated graph, restated on the graph as it was before anything was folded.

There each of the user's calls still computes what it does in their code. A layer's weight is scaled by what will be
folded into it, rounded, and scaled back, so that the BatchNorm after it sees what it always did.
"""

import dataclasses
import functools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fxq.errors import FxqError
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.ir.queries import locate
from fxq.ir.views import Operation, Variable
from fxq.planning.ownership import input_quantizer_nodes
from fxq.rewrite.batch_norm import gain_and_shift
from fxq.rewrite.folding import scaled_weight
from fxq.rewrite.identities import DROPOUTS
from fxq.rewrite.pattern import call
from fxq.training.batching import BatchedLayer, can_batch, quantize_activation
from fxq.training.formulas import Formula, Home, Shortcut
from fxq.training.quantizer_set import VECTOR_NAMES, QuantizerSet
from fxq.training.quantizers import NEGLIGIBLE_GAIN, TrainableActivation, TrainableConstant

_FOLDED = ("add", "batch_norm", "mul", "sub")
_INVERSES = {"sub": "add", "mul": "div"}


class Edit(NamedTuple):
    """`op` now reads, or its readers now see, `new` in place of `old`. A layer without a bias had None."""

    op: Operation
    old: Variable | None
    new: Variable


class Unfolded:
    """Inserts `quantizers` into `graph`, of which `calibrated` is a normalized copy.

    `results` names the values that the user's calls return. Only these can be quantized where they arise.

    Attributes:
        inputs: the edits to what operations read.
        outputs: the edits to what they give, by that.
        homes: where the vectors of smoothing are kept, by their names in the graph.
        activations: the quantizers of static activations.
        batched: the layers whose weights can be rounded together.
    """

    def __init__(
        self, graph: Graph, calibrated: Graph, quantizers: QuantizerSet, results: Container[str | None]
    ) -> None:
        self.graph, self._quantizers, self._results = graph, quantizers, results
        self.inputs: list[Edit] = []
        self.outputs: dict[Variable, Edit] = {}
        self.homes: dict[str, Home] = {}
        self.activations = [child for child in quantizers.children() if isinstance(child, TrainableActivation)]
        self.batched: list[BatchedLayer] = []
        self._shortcuts: dict[Variable, Shortcut] = {}
        self._stand_ins = {child: functools.partial(quantize_activation, child) for child in self.activations}
        self._upstream = {name: {*_operations_behind(output)} for name, output in graph.outputs.items()}
        self._operations, self._kept = dict(graph.operations), set(calibrated.operations)
        self._variables = {variable._names[0]: variable for variable in graph.variables.values()}
        # Found first, since each quantizer that goes in hides the way.
        layers = [(layer, *self._counterpart(layer)) for layer in all_layers(calibrated) if layer.weight_quantizer]
        norms = {op: norm for op in calibrated.operations.values() if (norm := self._lowered_norm(op))}
        inner = {node for shift in norms for node in _scaling_before(shift)[1:]}
        nodes = {node: self._edges(node) for node in input_quantizer_nodes(calibrated) if node not in inner}
        for layer, captured, folded in layers:
            self._quantize_layer(layer, captured, folded)
        for op in calibrated.operations.values():
            if op in nodes:
                self._quantize_node(op, *nodes[op])
            elif op in norms:
                self._quantize_norm(norms[op], op)
            elif op.name in self._operations:
                self._quantize_constants(op, self._operations[op.name])

    def as_read(self, variable: Variable) -> Variable:
        """What its readers see."""
        return self.outputs[variable].new if variable in self.outputs else variable

    def formula(
        self,
        given: Sequence[Variable],
        wanted: Sequence[Variable],
        home_of: Callable[[str], Home | None],
        stand_ins: Mapping[Any, Callable[..., Any]] | None = None,
    ) -> Formula:
        """One whose quantizers take their results from the step's batches, where they can."""
        return Formula(given, wanted, home_of, {**self._stand_ins, **(stand_ins or {})}, self._shortcuts)

    def _counterpart(self, layer: Layer) -> tuple[Layer, list[tuple[Operation, Variable]]]:
        """With each operation that was folded into it, and what that reads."""
        captured = dataclasses.replace(layer, op=self._operations[layer.op.name])
        folded, value = [], captured.op.output
        while captured.takes_bias and (op := value.sole_consumer) and op.output._names[0] in layer.op.output._names:
            folded += [(op, value)] * (op.type in _FOLDED)
            value = op.output
        return captured, folded

    def _lowered_norm(self, op: Operation) -> Operation | None:
        """The BatchNorm that could not fold, if `op` is the shift of the scale and shift that it became."""
        if op.type != "add" or op.name in self._operations or not any(map(self._quantizers.of, op.inputs)):
            return None
        replaced = (self._variables[name].producer for name in op.output._names if name in self._variables)
        return next((norm for norm in replaced if norm and norm.type == "batch_norm"), None)

    def _edges(self, node: Operation) -> tuple[Variable | None, list[tuple[Operation, int]]]:
        """The value that is quantized for all its readers or, where some read it as it is, the others' ports."""
        is_smoothed, source = bool(self._quantizers.vectors_at(node)), node.inputs[0]
        while (op := source.producer) and op.quantizer:
            source = op.inputs[0]
        alike = {self._variables[name] for name in source._names if name in self._variables}
        values = [value for value in alike if not (value.producer and value.producer.type in (*DROPOUTS, "to"))]
        if values and not is_smoothed and source.sole_consumer == node and self._is_result(max(values)):
            return max(values), []
        readers = {op.name for op in _readers(node)}
        uses = sorted({use for value in alike for use in value.uses if alike.isdisjoint(use[0].outputs)})
        # One that normalization has replaced by others, such as a BatchNorm that cannot fold, is read by those.
        is_replaced = bool(readers - self._operations.keys())
        return None, [
            (op, port) for op, port in uses if op.name in readers or (is_replaced and op.name not in self._kept)
        ]

    def _is_result(self, variable: Variable) -> bool:
        return any(name in self._results for name in variable._names) and variable.producer is not None

    def _quantize_node(self, node: Operation, source: Variable | None, edges: list[tuple[Operation, int]]) -> None:
        trainable = self._quantizers.at[node.name]
        if not (source or edges):
            raise out_of_reach(next(iter(node.parents), node))
        if source:
            self._replace_result(source, self.graph._quantize(self.as_read(source), trainable))
        for op, port in edges:
            # Dropout stretches what it keeps beyond the calibrated range, so the quantizer goes before it.
            first, first_port = op, port
            while (
                (before := first.inputs[first_port].producer)
                and before.type in DROPOUTS
                and before.output.sole_consumer
            ):
                first, first_port = before, 0
            quantized = self.graph._quantize(self._smoothed(first.inputs[first_port], node), trainable)
            if first != op:  # what is dropped must become the model's own zero, not the centre
                for type in reversed(self._quantizers.vectors_at(node)):
                    quantized = call(_INVERSES[type], quantized, self._vector(node, type))
                self._set(op, port, self._smoothed(op.inputs[port], node))
            self._set(first, first_port, quantized)

    def _quantize_constants(self, op: Operation, captured: Operation) -> None:
        for port, operand in enumerate(op.inputs):
            if isinstance(trainable := self._quantizers.of(operand), TrainableConstant):
                self._set(captured, port, self.graph._quantize(captured.inputs[port], trainable))

    def _quantize_norm(self, norm: Operation, add: Operation) -> None:
        """From the norm's result, so that it still normalizes as its mode says."""
        mul, *nodes = _scaling_before(add)

        def rounded(vector: Variable, deployed: Variable) -> Variable:
            trainable = self._quantizers.of(deployed)
            return self.graph._quantize(vector, trainable) if trainable else vector

        gain, shift = (call("reshape", vector, add.inputs[1].shape) for vector in gain_and_shift(norm))
        excess = call("div", call("sub", rounded(gain, mul.inputs[1]), gain), _without_zeros(gain))
        product = call("sub", norm.output, shift)
        product = call("add", product, call("detach", call("mul", product, excess)))
        for node in nodes:
            product = rounded(product, node.output)
        self._replace_result(norm.output, call("add", product, rounded(shift, add.inputs[1])))

    def _quantize_layer(self, layer: Layer, captured: Layer, folded: list[tuple[Operation, Variable]]) -> None:
        node, weight, bias = layer.input.producer, captured.weight, captured.bias
        steps, stored, corrected = self._quantizers.vectors_at(node), [weight, *filter(None, [bias])], None
        if node and "sub" in steps:
            lost = call("matmul", weight, self._vector(node, "sub"))
            bias = call("add", bias, lost) if bias else lost
        if node and "mul" in steps:
            weight = call("div", weight, self._vector(node, "mul"))
        self._set(captured.op, captured.weight_port, weight)
        gain, deployed_bias = _fold(captured, folded, bias)
        gain = gain and _without_zeros(gain)
        deployed = scaled_weight(captured, gain) if gain else weight
        trainable: Any = self._quantizers.of(layer.op.inputs[layer.weight_port])
        rounded = self.graph._quantize(deployed, trainable)
        if gain:
            rounded = scaled_weight(captured, inverse := call("reciprocal", gain), rounded)
        self._set(captured.op, captured.weight_port, rounded)
        if deployed_bias and (of_bias := self._quantizers.of(layer.op["bias"])):
            corrected = self.graph._quantize(deployed_bias, of_bias, deployed)
            if folded:
                error = call("sub", corrected, deployed_bias)
                error = call("mul", error, inverse) if gain else error
                corrected = call("add", bias, error) if bias else error
            self.inputs.append(Edit(captured.op, captured.op["bias"], corrected))
            captured.op.set_input("bias", corrected)
        norms = [op for op, _ in folded]
        if [op.type for op in norms] in ([], ["batch_norm"]):
            operands = {"weight": weight, "bias": bias}
            self._add_shortcut(layer, stored, operands, next(iter(norms), None), [rounded, *filter(None, [corrected])])

    def _add_shortcut(
        self,
        layer: Layer,
        stored: list[Variable],
        operands: dict[str, Variable | None],
        norm: Operation | None,
        outputs: list[Variable],
    ) -> None:
        """Where a batch can round the layer. `stored` are its weight and bias, as the model has them."""
        if norm:
            stored = [*stored, *norm.inputs[1:]]
            operands = operands | {"gamma": norm["weight"], "variance": norm["running_var"]}
        trainable: Any = self._quantizers.of(layer.op.inputs[layer.weight_port])
        has_vectors_by_row = all(vector.shape == stored[0].shape[:1] for vector in stored[1:])
        if not (can_batch(trainable) and has_vectors_by_row and all(variable.is_parameter for variable in stored)):
            return
        present = {field: variable for field, variable in operands.items() if variable}
        batched = BatchedLayer(
            weight=trainable,
            bias=self._quantizers.of(layer.op["bias"] if layer.bias else None),  # type: ignore[arg-type]
            names=[variable.name for variable in stored],
            alone=Formula(stored, outputs, self.homes.get),
            operands=Formula(stored, list(present.values()), self.homes.get),
            fields=list(present),
            epsilon=norm["eps"] if norm else None,
            outputs=frozenset(name for name, behind in self._upstream.items() if layer.op.name in behind),
        )
        self.batched.append(batched)
        self._shortcuts |= dict.fromkeys(outputs, Shortcut(batched, stored, outputs))

    def _set(self, op: Operation, port: int, new: Variable) -> None:
        if (old := op.inputs[port]) != new:
            self.inputs.append(Edit(op, old, new))
            op.set_input(port, new)

    def _replace_result(self, result: Variable, new: Variable) -> None:
        assert result.producer is not None
        self.graph.replace(self.as_read(result), new)
        self.outputs[result] = Edit(result.producer, result, new)

    def _smoothed(self, variable: Variable, node: Operation) -> Variable:
        for type in self._quantizers.vectors_at(node):
            variable = call(type, variable, self._vector(node, type))
        return variable

    def _vector(self, node: Operation, type: str) -> Variable:
        trainable, name = self._quantizers.at[node.name], VECTOR_NAMES[type]
        vector = self.graph.add_constant(f"fxq_{name}", getattr(trainable, name))
        self.homes[vector.name] = trainable, name
        return vector


def out_of_reach(op: Operation) -> FxqError:
    return FxqError(
        f"Cannot train {locate(op)}: fxq cannot reach that call in the model. Keep it float with overrides."
    )


def _readers(node: Operation) -> Iterator[Operation]:
    for op in node.children:
        yield from _readers(op) if op.quantizer else [op]


def _scaling_before(shift: Operation) -> list[Operation]:
    """The product that it adds to, and the quantizers in between."""
    source = shift.parents[0]
    return [*(_scaling_before(source) if source.quantizer else ()), source]


def _operations_behind(variable: Variable) -> list[str]:
    return [op.name for op in (variable.producer, *variable.producer.upstream())] if variable.producer else []


def _without_zeros(gain: Variable) -> Variable:
    """Nothing of such a channel is deployed, but its gain still learns from it. It takes the least of the others."""
    size = call("abs", call("detach", gain))
    is_zero = call("lt", size, NEGLIGIBLE_GAIN)
    least = call("amin", call("masked_fill", size, is_zero, 1.0))
    return call("where", is_zero, least, gain)


def _fold(
    layer: Layer, folded: list[tuple[Operation, Variable]], bias: Variable | None
) -> tuple[Variable | None, Variable | None]:
    """The factor that these operations put on each of the layer's channels, and the bias that they leave it with."""
    gain = None
    for op, value in folded:
        factor = None
        if op.type == "batch_norm":
            factor, bias = gain_and_shift(op, bias)
        else:
            constant = op["other"] if op["self"] == value else op["self"]
            ones = op.graph.add_operation(
                "ones", [[layer.channels]], dtype=torch.float32, device=op.graph.device
            ).output
            vector = call("mul", ones, call("reshape", constant, [-1]) if isinstance(constant, Variable) else constant)
            if op.type == "mul":
                factor, bias = vector, bias and call("mul", bias, vector)
            else:
                addend = call("mul", vector, op["alpha"] if op.type == "add" else -op["alpha"])
                bias = call("add", bias, addend) if bias else addend
        gain = call("mul", gain, factor) if gain and factor else gain or factor
    return gain, bias
