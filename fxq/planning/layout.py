"""Which tensors are quantized, edge by edge.

A layer's input is quantized. Its output is only where the kernel needs that. Other operators run on integers when all
they read is quantized already and a layer wants their result. So a CNN stays integer, while a transformer's residual
stream, norms and softmax stay float, as does a tail that mixes ranges.

An NPU's kernels are worth quantizers wherever they match. There an operator without a weight takes the bits of the
layer before it, and a tensor is converted where two widths meet.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import torch

from fxq.errors import FxqError
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, layers_of
from fxq.ir.operators import CLAMPS
from fxq.ir.plan import Quantization
from fxq.ir.queries import clamp_bounds
from fxq.ir.views import Operation, Variable, passes_scale
from fxq.numerics.formats import Format
from fxq.planning.backend import Backend, Schemes
from fxq.planning.bytes import BYTE_RANGE, bytes_behind, centring_steps, takes_bytes
from fxq.planning.kernels import Kernel, Match, Operands
from fxq.planning.matching import Tensors, may_saturate
from fxq.planning.schemes import Scheme
from fxq.planning.size_only import size_only_operations


class Layout(Tensors):
    """The quantizers that a float graph is to get."""

    def __init__(self) -> None:
        self.on_edge: dict[tuple[Operation, int], Quantization] = {}  # for one reader
        self.after: dict[Operation, Quantization] = {}  # for all readers
        self.returned: dict[Variable, Quantization] = {}  # for the graph's outputs

    def of(self, variable: Variable) -> Quantization | None:
        if (op := variable.producer) is None:
            return None
        return self.after.get(op) or (self.read(op, 0) if passes_scale(op) else None)

    def read(self, op: Operation, port: int) -> Quantization | None:
        return self.on_edge.get((op, port)) or self.of(op.inputs[port])

    def written(self, op: Operation) -> Quantization | None:
        if op in self.after:
            return self.after[op]
        uses = {self.on_edge.get(edge) for edge in op.output.uses}
        uses |= {self.returned.get(op.output)} if op.output.is_output else set()
        return only if len(uses) == 1 and (only := uses.pop()) and only.kind == "activation" else None

    def require(self, op: Operation, port: int, wanted: Quantization) -> None:
        if self.read(op, port) != wanted:
            self.on_edge[op, port] = wanted


class Placer:
    """Goes backwards to learn what each kernel wants, and then forwards to lay out the quantizers.

    Attributes:
        size_only: the operations that a runtime with fixed shapes computes as it loads the file.
        unplaced: all that the runtime never computes.
    """

    def __init__(
        self,
        graph: Graph,
        backend: Backend,
        scheme: Scheme,
        schemes: Mapping[Layer, Scheme],
        overridden: Schemes,
        pinned: Collection[str],
    ) -> None:
        self._graph, self._backend, self._kernels = graph, backend, backend._quantized_kernels
        self._scheme, self._schemes, self._overridden = scheme, schemes, overridden
        self._kept_float = {graph.operations[name] for name in pinned}
        self._layers: dict[Operation, list[Layer]] = {}
        for layer in schemes:
            self._layers.setdefault(layer.op, []).append(layer)
        self._matches: dict[Operation, Match] = {}
        self._wanted: dict[Variable, set[Format]] = defaultdict(set)
        self._layout, self._fused = Layout(), set[Operation]()
        self._transparent = {*CLAMPS, *(type for kernel in self._kernels for type in kernel.fuses)}
        self._is_npu = backend._prefers_integers
        self._leaders = _leaders_of(graph) if self._is_npu else {}
        self._followed = {op for layer in schemes for op in layer.op.upstream()} if self._is_npu else set()
        self.size_only = size_only_operations(graph) if self._is_npu else set()
        on_bytes = {layer.input.producer for layer, scheme in schemes.items() if takes_bytes(scheme)}
        centring = {step for op in centring_steps(graph) & on_bytes for step in (op, *op.parents)}
        self.unplaced = self.size_only | (centring if self._is_npu else set())

    def run(self, output_format: Format | None) -> Layout:
        """With `output_format`, the graph's float outputs are quantized too."""
        returned = dict.fromkeys(_float_outputs(self._graph), output_format) if output_format else {}
        self._wanted |= {output: {format} for output, format in returned.items()}
        operations = [op for op in self._graph.operations.values() if op not in self.unplaced]
        for op in reversed(operations):
            self._match(op)
            self._note_demand(op)
        for op in operations:
            for layer in self._layers.get(op, ()):
                self._quantize_layer(layer)
            if (match := self._matches.get(op)) and match.root == op and op not in self._fused:
                (self._quantize_to_one_width if match.kernel._has_one_width else self._quantize_kernel)(match)
            elif self._is_npu and passes_scale(op):
                self._quantize_before_moving(op)
        for output, format in returned.items():
            source = self._layout.of(output)
            is_fit = source and source.kind == "activation" and (source.format == format or not self._is_npu)
            self._layout.returned[output] = source if source and is_fit else Quantization(format)
        return self._layout

    def operands(self, layer: Layer) -> Operands | None:
        if (scheme := self._schemes.get(layer)) is None:
            return None
        if scheme.activations or layer.op in self._kept_float:
            return Operands.of(scheme)
        rounded = next(filter(None, (kernel._rounded_input(layer, scheme.weights) for kernel in self._kernels)), None)
        return Operands(scheme.weights, rounded, rounded is not None)

    def wants_integers(self, match: Match) -> bool:
        return bool(self._wanted[match.root.output])

    # Backwards

    def _match(self, op: Operation) -> None:
        for found in (found for kernel in self._kernels for found in kernel._matches(op, self)):
            if isinstance(found, Match) and not any(
                member in self._kept_float or member in self._matches for member in found.operations
            ):
                self._matches |= dict.fromkeys(found.operations, found)

    def _note_demand(self, op: Operation) -> None:
        """Record in which formats the operations downstream want the inputs of `op`."""
        wanted = {format for output in op.outputs for format in self._wanted[output]}
        for layer in self._layers.get(op, ()):
            if format := self._static_format(layer):
                self._wanted[layer.input].add(format)
        if wanted and (passes_scale(op) or op.type in self._transparent):
            self._wanted[op.inputs[0]] |= wanted
        elif (match := self._matches.get(op)) and match.root == op and match.kernel._is_noticed_upstream:
            required = self._required_format(match)
            formats = {required} if required else {_widened(format, match.kernel) for format in wanted}
            for reader, port in match.edges:
                self._wanted[reader.inputs[port]] |= formats

    def _static_format(self, layer: Layer) -> Format | None:
        return None if self._schemes[layer].dynamic else self._schemes[layer].activations

    def _required_format(self, match: Match) -> Format | None:
        """That of its inputs, for a kernel that is worth quantizers wherever it matches."""
        if match.kernel._has_one_width:
            return self._width(match.root)
        if match.layers:
            return self._static_format(match.layers[0])
        scheme = self._overridden.get(match.root) or self._scheme
        format = scheme.activations if match.kernel.quantizes_inputs and not scheme.dynamic else None
        return format if format and match.kernel._suits(match, format) else None

    def _width(self, op: Operation) -> Format | None:
        """In which an NPU computes `op`. What follows the last layer is small, and may mix ranges, so it is widest."""
        leader = op if op in self._overridden else self._leaders.get(op)
        if leader is None:
            format = self._widest_wanted(op) or self._scheme.activations
        elif leader in self._layers and self._layers[leader][0].kind != "embedding":
            format = self._static_format(self._layers[leader][0])
        else:
            scheme = self._overridden.get(leader, self._scheme if leader in self._layers else None)
            format = scheme.activations if scheme and not scheme.dynamic else None
        is_tail = op not in self._followed and op not in self._layers and op not in self._overridden
        return dataclasses.replace(format, bits=self._backend._most_bits) if format and is_tail else format

    def _widest_wanted(self, op: Operation) -> Format | None:
        wanted = (format for output in op.outputs for format in self._wanted[output])
        return max(wanted, key=lambda format: format.bits, default=None)

    # Forwards

    def _quantize_layer(self, layer: Layer) -> None:
        scheme, operands, layout = self._schemes[layer], self.operands(layer), self._layout
        # A table takes the codes of a layer that is tied to it, so that a file holds them once.
        tied = (other for other in self._schemes if other.weight == layer.weight)
        paired = any(map(self._is_paired, tied if layer.kind == "embedding" else [layer]))
        layout.on_edge[layer.op, layer.weight_port] = Quantization(scheme.weights, "weight", paired=paired)
        if format := self._static_format(layer):
            edge, pad = (layer.op, layer.input_port), layer.input.producer
            if pad and pad.type == "pad" and passes_scale(pad) and pad.output.sole_consumer:
                edge = pad, 0  # so that the padding can become the convolution's own
            is_exact = takes_bytes(scheme) and bytes_behind(layer.input)
            layout.require(*edge, Quantization(format, fixed=BYTE_RANGE if is_exact else None))
        elif dynamic := operands and operands.activations:
            layout.require(layer.op, layer.input_port, Quantization(dynamic, "dynamic"))

    def _is_paired(self, layer: Layer) -> bool:
        """A filter on raw pixels is smooth, so the limit on pairs would cost it a whole bit.

        Unless GPTQ makes up for that, export stores it unsigned, for a slower kernel.
        """
        kernel = match.kernel if (match := self._matches.get(layer.op)) else None
        return may_saturate(layer, self.operands(layer), kernel, self._kernels) and not layer.reads_pixels

    def _quantize_kernel(self, match: Match) -> None:
        required, wanted = self._required_format(match), self._wanted[match.root.output]
        formats = {edge: self._calibrated_format(*edge) for edge in match.edges}
        floats = [edge for edge, format in formats.items() if format is None]
        is_cheap = all(self._is_cheap_to_quantize(op, op.inputs[port], formats.values()) for op, port in floats)
        format = required or (next(filter(None, formats.values()), None) if is_cheap and wanted else None)
        for edge in floats:
            if format is None:
                return
            self._layout.require(*edge, Quantization(format))
        if match.kernel.output == "quantized" and (required or any(map(match.kernel._takes, wanted))):
            self._quantize_output(match)

    def _is_cheap_to_quantize(self, op: Operation, operand: Variable, others: Iterable[Format | None]) -> bool:
        """A gate of one pixel is, and a sum's skip that a layer quantizes anyway. That spares `others` a round trip."""
        fitting = {Quantization(format) for format in others if format and op.type == "add"}
        is_gate = operand.producer is not None and operand.producer._is_helper
        return is_gate or not fitting.isdisjoint(map(self._layout.on_edge.get, operand.uses))

    def _quantize_to_one_width(self, match: Match) -> None:
        if (format := self._width(match.root)) is None:
            return
        for op, port in match.edges:
            operand = match.kernel._operand_format(op, port, format)
            self._layout.require(
                op, port, Quantization(operand, "weight" if op.inputs[port].is_constant else "activation")
            )
        if match.kernel.output == "quantized":
            self._quantize_output(match, format)

    def _quantize_before_moving(self, op: Operation) -> None:
        """So that an NPU moves integers."""
        if op.inputs[0].dtype != torch.float32 or self._layout.read(op, 0) or op in self._kept_float:
            return
        if format := self._widest_wanted(op) or (None if self._backend._has_float else self._width(op)):
            self._layout.require(op, 0, Quantization(format))

    def _quantize_output(self, match: Match, format: Format | None = None) -> None:
        kernel, last = match.kernel, match.root
        if not kernel.output_range and (activation := last.output.sole_consumer) and self._fuses(kernel, activation):
            last = activation
            self._fused.update([activation] * kernel._has_one_width)
        format = format or self._output_format(match, last.output)
        self._layout.after[last] = Quantization(format, fixed=kernel.output_range)
        for edge in match.edges if kernel.shares_scale else ():
            if not edge[0].inputs[edge[1]].is_constant:
                self._layout.require(*edge, Quantization(format))

    def _output_format(self, match: Match, output: Variable) -> Format:
        wanted = self._wanted[output]
        sources = (self._calibrated_format(op, port) for op in match.operations for port in range(len(op.inputs)))
        format = next(iter(wanted) if len(wanted) == 1 else filter(None, sources))
        fits = len(wanted) == 1 and format.bits <= match.kernel._most_bits and self._only_layers_read(output)
        return format if fits else _widened(format, match.kernel)

    def _calibrated_format(self, op: Operation, port: int) -> Format | None:
        source = self._layout.read(op, port)
        return source.format if source and source.kind == "activation" else None

    def _fuses(self, kernel: Kernel, op: Operation) -> bool:
        is_allowed = op.type in kernel.fuses and op not in self._kept_float
        return is_allowed and (op.type not in CLAMPS or _keeps_zero(op))

    def _only_layers_read(self, variable: Variable) -> bool:
        """Whether a narrow format here would touch nothing but the layers that ask for it."""
        return not variable.is_output and all(
            all(map(self._static_format, self._layers[op]))
            if op in self._layers
            else passes_scale(op) and all(map(self._only_layers_read, op.outputs))
            for op in variable.consumers
        )


def _leaders_of(graph: Graph) -> dict[Operation, Operation]:
    """For each operation, itself or the latest layer upstream. On an NPU it computes with that layer's bits."""
    leaders, known = dict[Operation, Operation](), size_only_operations(graph)
    for op in (op for op in graph.operations.values() if op not in known):
        if upstream := [op] if layers_of(op) else [leaders[parent] for parent in op.parents if parent in leaders]:
            leaders[op] = max(upstream)
    return leaders


def _float_outputs(graph: Graph) -> list[Variable]:
    floats = [output for output in graph.outputs.values() if output.is_tensor and output.dtype.is_floating_point]
    if other := next((output.dtype for output in floats if output.dtype != torch.float32), None):
        raise FxqError(f"Integer outputs stand for float32, not {other}. Convert the model with .float() first.")
    return floats


def _widened(format: Format, kernel: Kernel) -> Format:
    """Between kernels, where no layer asks for fewer, a tensor has at least 8 bits."""
    return dataclasses.replace(format, bits=min(max(8, format.bits), kernel._most_bits), exponent_bits=0)


def _keeps_zero(clamp: Operation) -> bool:
    """Whether the range of a quantizer, which always holds zero, can stand in for `clamp`."""
    bounds = clamp_bounds(clamp)
    return bounds is not None and bounds[0] <= 0 < bounds[1]
