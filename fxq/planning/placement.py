"""Where quantizers go, edge by edge.

A layer's input is quantized. Its output is only where the kernel needs that. Other operators run on integers when all
they read is quantized already and a layer wants their result. So a CNN stays integer, while a transformer's residual
stream, norms and softmax stay float, as does a tail that mixes ranges.

An NPU's kernels are worth quantizers wherever they match. There an operator without a weight takes the bits of the
layer before it, and a tensor is converted where two widths meet.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from fxq.capture.ends import BOTH_ENDS, Ends
from fxq.errors import FxqError
from fxq.ir.float32 import compute_in_float32
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.ir.operators import CLAMPS
from fxq.ir.queries import clamp_bounds, locate
from fxq.ir.views import Operation, Variable, passes_scale, site_of
from fxq.numerics.formats import Format
from fxq.numerics.quantizers import ActivationQuantizer, BiasQuantizer, DynamicQuantizer, Quantizer, WeightQuantizer
from fxq.planning.bytes import BYTE_RANGE, bytes_behind, centring_steps, fold_normalization
from fxq.planning.kernels import Kernel, Match, Operands
from fxq.planning.masks import MASKED, only_softmax_reads
from fxq.planning.ownership import leaders_of
from fxq.planning.refusal import computes_floats, refuse_float
from fxq.planning.regions import respell_for_integers, stranded_helpers
from fxq.planning.respelling import respell
from fxq.planning.schemes import Scheme
from fxq.planning.selection import select_schemes
from fxq.planning.size_only import SIZE_ONLY, size_only_operations
from fxq.rewrite.identities import READS_STRIDES
from fxq.targets.planning import candidates, may_saturate, survey
from fxq.targets.target import Target

_NEGLIGIBLE = 1e-9  # such a constant guards a division. It becomes zero, since no kernel takes so fine a grid


@dataclass(frozen=True)
class Placement:
    target: Target
    scheme: Scheme
    for_training: bool = False
    ends: Ends = BOTH_ENDS
    integer_outputs: bool = False

    def apply(
        self, graph: Graph, overridden: Mapping[Operation, Scheme | None], why: Mapping[str, str] | None = None
    ) -> None:
        """Insert quantizers without scales, and write the plan.

        `why` is for a graph that was placed before, and explains the overrides that are not the user's.
        """
        if any(op.quantizer for op in graph.operations.values()):
            raise FxqError(f"{graph.name} is already quantized. Start again from the float model.")
        target = self.target._runtime.for_training(self.target) if self.for_training else self.target
        schemes, reasons = select_schemes(graph, target, self.scheme, overridden, self.ends)
        _check_parameters(graph, schemes)
        if self.target.static_graph and (loop := next((op for op in graph.operations.values() if op.subgraphs), None)):
            raise FxqError(
                f"The target {self.target.name!r} runs no control flow, as in {locate(loop)}. Quantize the parts "
                "around it with submodules=[...]."
            )
        compute_in_float32(graph)
        if why is None and not self.for_training:  # checkpoints hold a scale for each of the model's own operators
            for layer in (layer for layer, scheme in schemes.items() if _takes_bytes(scheme)):
                fold_normalization(layer)
            overridden = respell(graph, target, self.scheme, overridden)
            if respell_for_integers(graph, target, schemes, overridden):
                schemes, reasons = select_schemes(graph, target, self.scheme, overridden, self.ends)
        for layer in stranded_helpers(graph, target, schemes, overridden):
            reasons[layer.op.name] = "it lies outside the integer kernels"
            del schemes[layer]
        graph.requires_grad_(False)
        prefer_channels_last(graph)
        placer = _Placer(graph, dataclasses.replace(self, target=target), schemes, overridden)
        placer.run()
        reasons |= {op.name: SIZE_ONLY for op in placer.known if computes_floats(op)}
        graph._adopt(survey(graph, self.target, {name: (why or {}).get(name, own) for name, own in reasons.items()}))
        if not target._runtime.has_float:
            refuse_float(graph, target, placer.unplaced, for_training=self.for_training)
        for layer in schemes:  # last, since sharing a scale replaces quantizers
            if layer.bias and layer.bias.is_parameter and layer.bias.shape == (layer.channels,):
                quantize_bias(layer, layer.bias, layer.op._choice._bias_bits)


def without_quantizers(graph: Graph) -> Graph:
    """The float reference. It shares its tensors with `graph`."""
    plain = graph._fork()
    plain._adopt(None)
    plain._has_integer_outputs = False
    for op in list(plain.operations.values()):
        if op.quantizer:
            plain.remove(op)
    return plain


class _Placer:
    """Goes backwards to choose kernels and learn what each wants, then forwards to insert the quantizers."""

    def __init__(
        self,
        graph: Graph,
        placement: Placement,
        schemes: Mapping[Layer, Scheme],
        overridden: Mapping[Operation, Scheme | None],
    ) -> None:
        self.graph, self.placement, self.schemes, self.overridden = graph, placement, schemes, overridden
        self.target, self.kernels = placement.target, placement.target._kernels
        self.kept_float = {op for op, choice in overridden.items() if choice is None}
        self.layers: dict[Operation, list[Layer]] = {}
        for layer in schemes:
            self.layers.setdefault(layer.op, []).append(layer)
        self.matches: dict[Operation, Match] = {}
        self.wanted: dict[Variable, set[Format]] = defaultdict(set)
        self.shared: dict[tuple[object, ...], Variable] = {}
        self.fused: set[Operation] = set()
        self.is_whole = self.target._runtime.prefers_integers
        self.known = size_only_operations(graph) if self.is_whole else set()
        self.leaders = leaders_of(graph) if self.is_whole else {}
        self.followed = {op for layer in schemes for op in layer.op.upstream()} if self.is_whole else set()
        on_bytes = {layer.input.producer for layer, scheme in schemes.items() if _takes_bytes(scheme)}
        centring = {step for op in centring_steps(graph) & on_bytes for step in (op, *op.parents)}
        self.unplaced = self.known | (centring if self.is_whole else set())  # what the runtime never computes

    def run(self) -> None:
        operations, format = list(self.graph.operations.values()), self._output_format()
        if format:
            self.wanted |= {output: {format} for output in self._float_outputs()}
        operations = [op for op in operations if op not in self.unplaced]
        for op in reversed(operations):
            self._choose_kernel(op)
            self._note_demand(op)
        for op in operations:
            for layer in self.layers.get(op, ()):
                self._quantize_layer(layer)
            if (match := self.matches.get(op)) and match.root == op and op not in self.fused:
                (self._quantize_to_one_width if match.kernel._has_one_width else self._quantize_kernel)(match)
            elif self.is_whole and passes_scale(op):
                self._quantize_before_moving(op)
        if format:
            self._quantize_outputs(format)

    def operands(self, layer: Layer) -> Operands | None:
        if (scheme := self.schemes.get(layer)) is None:
            return None
        if scheme.activations:
            return Operands(scheme.weights, scheme.activations, scheme.dynamic)
        rounded = next(filter(None, (kernel._rounded_input(layer, scheme.weights) for kernel in self.kernels)), None)
        return Operands(scheme.weights, rounded, rounded is not None)

    def wants_integers(self, op: Operation) -> bool:
        return bool(self.wanted[op.output]) or self.placement.for_training  # checkpoints hold a scale for it

    def _output_format(self) -> Format | None:
        format = self.placement.scheme.activations if self.placement.integer_outputs else None
        return format and dataclasses.replace(format, bits=max(8, format.bits))

    def _float_outputs(self) -> list[Variable]:
        floats = [own for own in self.graph.outputs.values() if own.is_tensor and own.dtype.is_floating_point]
        if other := next((own.dtype for own in floats if own.dtype != torch.float32), None):
            raise FxqError(f"Integer outputs stand for float32, not {other}. Convert the model with .float() first.")
        return list(dict.fromkeys(floats))

    def _quantize_outputs(self, format: Format) -> None:
        for output in self._float_outputs():
            source = output.quantizer
            if not isinstance(source, ActivationQuantizer) or (self.is_whole and source.format != format):
                self.graph._replace_output(output, self._once(output, ActivationQuantizer(format)))
        self.graph._has_integer_outputs = True

    def _choose_kernel(self, op: Operation) -> None:
        for _, found in candidates(op, self.kernels, self):
            if isinstance(found, Match) and not any(
                own in self.kept_float or own in self.matches for own in found.operations
            ):
                self.matches |= dict.fromkeys(found.operations, found)

    def _static_format(self, layer: Layer) -> Format | None:
        return None if self.schemes[layer].dynamic else self.schemes[layer].activations

    def _own_format(self, match: Match) -> Format | None:
        """To which a kernel that is worth quantizers of its own takes its inputs."""
        if match.kernel._has_one_width:
            return self._width(match.root)
        if match.layers:
            return self._static_format(match.layers[0])
        scheme = self.overridden.get(match.root) or self.placement.scheme
        format = scheme.activations if match.kernel.quantizes_inputs and not scheme.dynamic else None
        return format if format and match.kernel._suits(match, format) else None

    def _width(self, op: Operation) -> Format | None:
        """In which an NPU computes `op`. What follows the last layer is small, and may mix ranges, so it is widest."""
        leader = op if op in self.overridden else self.leaders.get(op)
        if leader is None:
            wanted = (format for output in op.outputs for format in self.wanted[output])
            format = max(wanted, key=lambda own: own.bits, default=self.placement.scheme.activations)
        elif leader in self.layers and self.layers[leader][0].kind != "embedding":
            format = self._static_format(self.layers[leader][0])
        else:
            scheme = self.overridden.get(leader, self.placement.scheme if leader in self.layers else None)
            format = scheme.activations if scheme and not scheme.dynamic else None
        is_tail = op not in self.followed and op not in self.layers and op not in self.overridden
        return dataclasses.replace(format, bits=self.target.kernel_bits) if format and is_tail else format

    def _note_demand(self, op: Operation) -> None:
        """Record in which formats the operations downstream want the inputs of `op`."""
        wanted = {format for output in op.outputs for format in self.wanted[output]}
        for layer in self.layers.get(op, ()):
            if format := self._static_format(layer):
                self.wanted[layer.input].add(format)
        if wanted and (passes_scale(op) or op.type in (*CLAMPS, *self.target.fused_activations)):
            self.wanted[op.inputs[0]] |= wanted
        elif (match := self.matches.get(op)) and match.root == op and match.kernel._is_noticed_upstream:
            formats = {own} if (own := self._own_format(match)) else {_widened(one, match.kernel) for one in wanted}
            for reader, port in match.edges:
                self.wanted[reader.inputs[port]] |= formats

    def _quantize_kernel(self, match: Match) -> None:
        own = self._own_format(match)
        grids = {edge: edge[0].inputs[edge[1]].quantizer for edge in match.edges}
        floats = [edge for edge, grid in grids.items() if not isinstance(grid, ActivationQuantizer)]
        # Quantizing a gate of one pixel costs next to nothing, and spares the other input a round trip.
        is_cheap = all((gate := op.inputs[port].producer) and gate._is_helper for op, port in floats)
        others = (grid.format for grid in grids.values() if isinstance(grid, ActivationQuantizer))
        format = own or (next(others, None) if is_cheap and self.wanted[match.root.output] else None)
        for op, port in floats:
            if format is None:
                return
            op.set_input(port, self._once(op.inputs[port], ActivationQuantizer(format)))
        if match.kernel.output == "quantized" and (
            own or any(map(match.kernel._takes, self.wanted[match.root.output]))
        ):
            self._quantize_output(match)

    def _quantize_to_one_width(self, match: Match) -> None:
        has_constants = any(op.inputs[port].is_constant for op, port in match.edges)
        if (format := self._width(match.root)) is None or (has_constants and self.placement.for_training):
            return
        for op, port in match.edges:
            operand, own = op.inputs[port], match.kernel._operand_format(op, port, format)
            if operand.is_constant:
                op.set_input(port, self._once(operand, _constant_quantizer(operand, own)))
            elif getattr(operand.quantizer, "format", None) != own:
                op.set_input(port, self._once(operand, ActivationQuantizer(own)))
        if match.kernel.output == "quantized":
            self._quantize_output(match, format)

    def _quantize_before_moving(self, op: Operation) -> None:
        """So that an NPU moves integers."""
        source, wanted = op.inputs[0], [format for output in op.outputs for format in self.wanted[output]]
        if source.dtype == torch.float32 and not source.quantizer and op not in self.kept_float:
            format = max(wanted, key=lambda own: own.bits, default=None)
            if format := format or (None if self.target._runtime.has_float else self._width(op)):
                op.set_input(0, self._once(source, ActivationQuantizer(format)))

    def _quantize_output(self, match: Match, format: Format | None = None) -> None:
        kernel, output = match.kernel, match.root.output
        if not kernel.output_range and (activation := output.sole_consumer) and self._is_fused(activation):
            output = activation.output
            self.fused.update([activation] * kernel._has_one_width)
        quantizer = ActivationQuantizer(format or self._wanted_format(match, output), kernel.output_range)
        self.graph.replace(output, quantized := self.graph._quantize(output, quantizer))
        if kernel.shares_scale:
            self._share_scale(match, quantized)

    def _wanted_format(self, match: Match, output: Variable) -> Format:
        wanted = self.wanted[output]
        sources = (variable.quantizer for op in match.operations for variable in op.inputs)
        formats = (
            wanted if len(wanted) == 1 else (own.format for own in sources if isinstance(own, ActivationQuantizer))
        )
        format = next(iter(formats))
        fits = len(wanted) == 1 and format.bits <= (match.kernel.bits or 8) and self._only_layers_read(output)
        return format if fits else _widened(format, match.kernel)

    def _is_fused(self, op: Operation) -> bool:
        is_allowed = op.type in self.target.fused_activations and op not in self.kept_float
        return is_allowed and (op.type not in CLAMPS or _keeps_zero(op))

    def _share_scale(self, match: Match, output: Variable) -> None:
        """An input on a grid of another kind is quantized once more."""
        site, shared = output.producer, output.quantizer
        assert site is not None and isinstance(shared, ActivationQuantizer)
        for op, port in match.edges:
            source = op.inputs[port].quantizer
            if not isinstance(source, ActivationQuantizer) or source.fixed or source.format != shared.format:
                op.set_input(port, self.graph._quantize(op.inputs[port], ActivationQuantizer(shared.format)))
            self.graph._share(site_of(op.inputs[port]), site)  # type: ignore[arg-type]

    def _only_layers_read(self, variable: Variable) -> bool:
        """Whether a narrow format here would touch nothing but the layers that ask for it."""
        return not variable.is_output and all(
            all(map(self._static_format, self.layers[op]))
            if op in self.layers
            else passes_scale(op) and all(map(self._only_layers_read, op.outputs))
            for op in variable.consumers
        )

    def _quantize_layer(self, layer: Layer) -> None:
        scheme, op, operands = self.schemes[layer], layer.op, self.operands(layer)
        paired = any(map(self._is_paired, self._sharing_codes(layer)))
        weights = WeightQuantizer(scheme.weights, layer.weight.shape, layer.weight_axis, paired)
        # A table has its own quantizer, so that a tied layer can be refined without it.
        op.set_input(
            layer.weight_port,
            self._once(layer.weight, weights, layer.kind == "embedding", weights.axis, weights.paired),
        )
        if format := self._static_format(layer):
            source = layer.input.quantizer
            if not isinstance(source, ActivationQuantizer) or source.format != format:
                is_exact = _takes_bytes(scheme) and bytes_behind(layer.input)
                self._quantize_input(layer, ActivationQuantizer(format, BYTE_RANGE if is_exact else None))
        elif dynamic := operands and operands.activations:
            op.set_input(layer.input_port, self._once(layer.input, DynamicQuantizer(dynamic)))

    def _is_paired(self, layer: Layer) -> bool:
        """A filter on raw pixels is smooth, so the limit on pairs would cost it a whole bit.

        Unless GPTQ makes up for that, export stores it unsigned, for a slower kernel.
        """
        saturates = may_saturate(self.target, layer, self.operands(layer), layer.op in self.matches)
        return saturates and not layer.reads_pixels

    def _sharing_codes(self, layer: Layer) -> list[Layer]:
        """A table takes the codes of a layer that is tied to it, so that a file holds them once."""
        if layer.kind != "embedding" or self.placement.for_training:
            return [layer]
        return [own for own in self.schemes if own.weight == layer.weight]

    def _quantize_input(self, layer: Layer, quantizer: ActivationQuantizer) -> None:
        reader, port, pad = layer.op, layer.input_port, layer.input.producer
        if pad and pad.type == "pad" and passes_scale(pad) and pad.output.sole_consumer:
            reader, port = pad, 0  # so that the padding can become the convolution's own
        reader.set_input(port, self._once(reader.inputs[port], quantizer))

    def _once(
        self, variable: Variable, quantizer: ActivationQuantizer | DynamicQuantizer | WeightQuantizer, *role: object
    ) -> Variable:
        """All readers that want `variable` in the same way share one quantizer."""
        key = variable, type(quantizer), quantizer.format, *role
        if key not in self.shared:
            self.shared[key] = self.graph._quantize(variable, quantizer)
        return self.shared[key]


def quantize_bias(layer: Layer, bias: Variable, bits: int | None) -> None:
    """Without `bits` it stays float, but can still be corrected."""
    sources = (layer.input.quantizer, layer.weight_quantizer) if bits else None
    quantizer: Quantizer = BiasQuantizer(layer.channels, sources, bits or 32)  # type: ignore[arg-type]
    layer.op.set_input("bias", layer.op.graph._quantize(bias, quantizer))


def _constant_quantizer(constant: Variable, format: Format) -> WeightQuantizer:
    """For an operand that is no layer's weight. Its range needs no calibration."""
    quantizer, values = WeightQuantizer(format, constant.shape, 0), constant.value.detach()
    low, high = (values.clamp(min=MASKED) if only_softmax_reads(constant) else values).aminmax()
    quantizer.to(values.device).set_range(low, high.where(values.abs().amax() > _NEGLIGIBLE, 1.0))
    return quantizer


def _takes_bytes(scheme: Scheme) -> bool:
    return scheme.activations == Format(8) and not scheme.dynamic


def _widened(format: Format, kernel: Kernel) -> Format:
    """Between kernels, where no layer asks for fewer, a tensor has at least 8 bits."""
    return dataclasses.replace(format, bits=min(max(8, format.bits), kernel.bits or 8), exponent_bits=0)


def _keeps_zero(clamp: Operation) -> bool:
    """Whether the range of a quantizer, which always holds zero, can stand in for `clamp`."""
    bounds = clamp_bounds(clamp)
    return bounds is not None and bounds[0] <= 0 < bounds[1]


def _check_parameters(graph: Graph, schemes: Mapping[Layer, Scheme]) -> None:
    quantized = {variable for layer in schemes for variable in (layer.weight, layer.bias)}
    floats = [v for v in graph.variables.values() if v.is_parameter and v.dtype.is_floating_point and v.value.numel()]
    peaks = torch.stack([torch.stack(variable.value.detach().aminmax()).abs().amax() for variable in floats])
    for variable, peak in zip(floats, peaks.tolist(), strict=True):
        if math.isnan(peak) or (math.isinf(peak) and variable in quantized):
            user = f", read by {locate(variable.consumers[0])}," if variable.consumers else ""
            raise FxqError(
                f"{variable.name!r}{user} holds {'NaN' if math.isnan(peak) else 'infinity'}. Repair the weights."
            )


def prefer_channels_last(graph: Graph) -> None:
    """PyTorch's convolutions are faster so, and their outputs take on the layout of the weights."""
    if not any(op.type in READS_STRIDES for op in graph.operations.values()):
        for layer in all_layers(graph):
            if layer.op.type == "conv2d" and layer.weight.is_parameter:
                layer.weight.value = layer.weight.value.clone(memory_format=torch.channels_last)
