"""Which kernel computes each operation, once it is settled how the tensors are quantized."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, layers_of
from fxq.ir.plan import Choice, Quantization
from fxq.ir.views import Operation, passes_scale
from fxq.planning.kernels import NO_KERNEL, Kernel, Match, Operands


class Tensors(ABC):
    """How a graph's tensors are quantized: as a planner has decided, or as the graph's quantizers show."""

    @abstractmethod
    def read(self, op: Operation, port: int) -> Quantization | None:
        """Of an input of `op`."""

    @abstractmethod
    def written(self, op: Operation) -> Quantization | None:
        """Of the result of `op`, if one calibrated quantizer is all that reads it."""

    def inputs(self, op: Operation) -> tuple[Quantization | None, ...]:
        return tuple(self.read(op, port) for port in range(len(op.inputs)))

    def operands(self, layer: Layer) -> Operands | None:
        if (weights := self.read(layer.op, layer.weight_port)) is None:
            return None
        source = self.read(layer.op, layer.input_port)
        if source is None or source.kind == "weight":
            return Operands(weights.format, None)
        return Operands(weights.format, source.format, source.kind == "dynamic")

    def wants_integers(self, match: Match) -> bool:
        return self.last_fused(match) is not None

    def last_fused(self, match: Match) -> Operation | None:
        """The kernel's root or an activation function that it absorbs, whichever has a quantized result."""
        if self.written(match.root):
            return match.root
        activation = match.root.output.sole_consumer
        return activation if activation and activation.type in match.kernel.fuses and self.written(activation) else None


class Quantizers(Tensors):
    """For a graph that was edited, moved to another back end, or saved without a plan."""

    def read(self, op: Operation, port: int) -> Quantization | None:
        return Quantization.of(op.inputs[port].quantizer)

    def written(self, op: Operation) -> Quantization | None:
        found = Quantization.of(reader.quantizer) if (reader := op.output.sole_consumer) else None
        return found if found and found.kind == "activation" else None


def choose_kernels(
    graph: Graph, kernels: Sequence[Kernel], tensors: Tensors, pinned: Mapping[str, str], kept: Mapping[str, Choice]
) -> dict[str, Choice]:
    """A choice for each operation. Those in `pinned` are float for the reason given, and `kept` are not made again."""
    operations = [op for op in graph.operations.values() if not op.quantizer]
    choices = dict(kept)
    for op in operations:
        if op.name in pinned:
            choices[op.name] = Choice((op.name,), reason=pinned[op.name], inputs=tensors.inputs(op), pinned=True)
    for op in reversed(operations):
        if op.name not in choices:
            choices |= _choose(op, kernels, tensors, choices)
    return {op.name: choices[op.name] for op in operations}


def untouched(graph: Graph, kernels: Sequence[Kernel], choices: Mapping[str, Choice]) -> dict[str, Choice]:
    """The choices of kernels that still hold after an edit."""
    tensors, by_name = Quantizers(), {kernel.name: kernel for kernel in kernels}

    def holds(names: tuple[str, ...]) -> bool:
        if not all(name in graph.operations for name in names):
            return False
        *inner, last = group = [graph.operations[name] for name in names]
        choice = choices[last.name]
        if choice.requantizes and tensors.written(last) != choice.output:
            return False
        if any(tensors.inputs(op) != choices[op.name].inputs for op in group):
            return False
        if any(op.output.is_output or not set(op.children) <= set(group) for op in inner):
            return False
        # A loaded model has only the name of a user's kernel, which then cannot be asked again.
        kernel = by_name.get(str(choice.kernel))
        found = (match for op in group[-2:] for match in kernel._matches(op, tensors)) if kernel else None
        return found is None or any(isinstance(match, Match) and {*match.operations} <= {*group} for match in found)

    groups = {choice.operations for choice in choices.values() if choice.kernel}
    return {name: choices[name] for names in filter(holds, groups) for name in names}


def may_saturate(layer: Layer, operands: Operands | None, kernel: Kernel | None, kernels: Sequence[Kernel]) -> bool:
    """Whether a layer on `kernel` may overflow as `fxq.numerics.pairs` describes."""
    if not (operands and operands.activations) or layer.is_depthwise:  # those widen first
        return False
    formats = operands.weights, operands.activations
    if not operands.weights.symmetric or any(format.element.integer_bits != 8 or format.block for format in formats):
        return False
    if kernel is None and operands.dynamic:  # a runtime may find a kernel for that by itself
        return any(other.saturates and any(other.pattern._spans(layer.op)) for other in kernels)
    return kernel is not None and kernel.saturates


def _choose(
    op: Operation, kernels: Sequence[Kernel], tensors: Tensors, taken: Mapping[str, Choice]
) -> Mapping[str, Choice]:
    layers, alone = layers_of(op), Choice((op.name,), inputs=tensors.inputs(op))
    if not all(map(tensors.operands, layers)):
        return {op.name: replace(alone, reason="switched off")}
    if passes_scale(op) and (source := alone.inputs[0]) and source.kind == "activation":
        return {op.name: replace(alone, kernel=f"{op.type} of integers")}
    reason = NO_KERNEL
    for kernel in kernels:
        for found in kernel._matches(op, tensors):
            if isinstance(found, Match):
                is_split = any(map(tensors.written, found.operations[:-1]))
                if is_split or any(member.name in taken for member in found.operations):
                    continue
                if (refusal := _missing_quantizer(found, tensors)) is None:
                    return dict(_on_kernel(found, tensors, kernels))
            reason = f"{kernel.name} declines: {found if isinstance(found, str) else refusal}"
    saturates = any(may_saturate(layer, tensors.operands(layer), None, kernels) for layer in layers)
    return {op.name: replace(alone, reason=reason, saturates=saturates)}


def _missing_quantizer(match: Match, tensors: Tensors) -> str | None:
    for edge in match.edges:
        if (source := tensors.read(*edge)) is None or source.kind == "dynamic":
            return "an input is float"
        if not match.kernel._takes(source.format):
            return f"it does not take {source.format}"
    if match.kernel.output == "float":
        return None
    output = (last := tensors.last_fused(match)) and tensors.written(last)
    fits = output and (match.layers or match.kernel._takes(output.format))
    return None if fits else "no later kernel reads its integers"


def _on_kernel(match: Match, tensors: Tensors, kernels: Sequence[Kernel]) -> Iterator[tuple[str, Choice]]:
    kernel, operands = match.kernel, {layer: tensors.operands(layer) for layer in match.layers}
    last = tensors.last_fused(match) if kernel.output == "quantized" else None
    group = dict.fromkeys([*match.operations, last or match.root])
    is_static = operands and all(pair and pair.activations and not pair.dynamic for pair in operands.values())
    shared = Choice(
        tuple(op.name for op in group),
        kernel.name,
        requantizes=last is not None,
        bias_bits=kernel.bias_bits if is_static else None,
        shares_scale=kernel.shares_scale,
        saturates=any(may_saturate(layer, pair, kernel, kernels) for layer, pair in operands.items()),
    )
    for op in group:
        output, writes_nodes = tensors.written(op) if op == last else None, op == match.root and bool(kernel.write)
        yield op.name, replace(shared, inputs=tensors.inputs(op), output=output, writes_nodes=writes_nodes)
