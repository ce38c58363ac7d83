"""Where quantizers go, edge by edge.

A layer's input is quantized. Its output is only where the kernel needs that. Other operators run on integers when all
they read is quantized already and a layer wants their result. So a CNN stays integer, while a transformer's residual
stream, norms and softmax stay float, as does a tail that mixes ranges.
"""

import math
from collections.abc import Mapping

import torch

from fxq.capture.precision import compute_in_float32
from fxq.errors import FxqError
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer
from fxq.ir.operators import CLAMPS
from fxq.ir.views import Operation, Variable, locate, passes_scale
from fxq.numerics.formats import Format
from fxq.numerics.quantizers import ActivationQuantizer, BiasQuantizer, DynamicQuantizer, Quantizer, WeightQuantizer
from fxq.quant.overrides import Overrides, resolve_overrides
from fxq.quant.selection import select_schemes
from fxq.rewrite.identities import READS_STRIDES
from fxq.targets.runtimes import Target, target_from
from fxq.targets.schemes import Scheme, scheme_from


def place(
    graph: Graph, *, target: str = "onnxruntime", scheme: str | Scheme = "w8a8", overrides: Overrides | None = None
) -> None:
    """Insert quantizers into a normalized graph. They have no scales until `calibrate`."""
    if any(op.quantizer for op in graph.operations.values()):
        raise FxqError(f"{graph.name} is already quantized. Start again from the float model.")
    runtime, overridden = target_from(target), resolve_overrides(graph, overrides)
    schemes = select_schemes(graph, scheme_from(scheme), overridden)
    _check_parameters(graph, schemes)
    compute_in_float32(graph)
    graph.requires_grad_(False)
    _prefer_channels_last(graph, schemes)
    _Placer(graph, runtime, schemes, {op for op, choice in overridden.items() if choice is None}).run()


class _Placer:
    def __init__(
        self, graph: Graph, target: Target, schemes: Mapping[Layer, Scheme], kept_float: set[Operation]
    ) -> None:
        self.graph, self.target, self.schemes, self.kept_float = graph, target, schemes, kept_float
        self.layers: dict[Operation, list[Layer]] = {}
        for layer in schemes:
            self.layers.setdefault(layer.op, []).append(layer)
        self.wanted: dict[Variable, set[Format]] = {}
        self.shared: dict[tuple[object, ...], Variable] = {}

    def run(self) -> None:
        operations = list(self.graph.operations.values())
        for op in reversed(operations):
            self._note_demand(op)
        for op in operations:
            for layer in self.layers.get(op, ()):
                self._quantize_layer(layer)
            if self._writes_integers(op):
                self._quantize_output(op)

    def _static_format(self, layer: Layer) -> Format | None:
        return None if self.schemes[layer].dynamic else self.schemes[layer].activations

    def _has_kernel(self, layer: Layer) -> bool:
        activations = self._static_format(layer)
        return activations is not None and self.target.has_kernel(layer.kind, self.schemes[layer].weights, activations)

    def _limits_pairs(self, layer: Layer) -> bool:
        weights, activations = self.schemes[layer].weights, self.schemes[layer].activations
        # A filter on raw pixels is smooth, so the limit would cost it a whole bit. Export stores it unsigned instead.
        reads_pixels = layer.kind == "conv" and layer.weight.shape[1] <= 4
        return activations is not None and self.target.may_saturate(layer, weights, activations) and not reads_pixels

    def _note_demand(self, op: Operation) -> None:
        """Record in which formats the operations downstream want the inputs of `op`."""
        wanted = {format for output in op.outputs for format in self.wanted.get(output, ())}
        for layer in self.layers.get(op, ()):
            if format := self._static_format(layer):
                self.wanted.setdefault(layer.input, set()).add(format)
        if wanted and (passes_scale(op) or op.type in CLAMPS):
            self.wanted.setdefault(op.inputs[0], set()).update(wanted)
        elif wanted and self._has_integer_form(op):
            for variable in op.inputs:
                self.wanted.setdefault(variable, set()).update(self._widened(format) for format in wanted)

    def _widened(self, format: Format) -> Format:
        return Format(self.target.kernel_bits, symmetric=format.symmetric)

    def _has_integer_form(self, op: Operation) -> bool:
        if op.type not in self.target.integer_operators or op in self.kept_float:
            return False
        if op.type in ("add", "mul"):
            return len(op.inputs) == 2 and op.attrs.get("alpha", 1) == 1
        if op.type == "avg_pool2d":  # the kernel miscounts the border of these
            return not op["ceil_mode"] and op["divisor_override"] is None
        return op.type != "adaptive_avg_pool2d" or op["output_size"] == [1, 1]

    def _writes_integers(self, op: Operation) -> bool:
        if op in self.layers:
            return any(
                layer.kind in self.target.requantizing_layers and self._has_kernel(layer) for layer in self.layers[op]
            )
        wanted = self.wanted.get(op.output, set())
        return (
            self._has_integer_form(op)
            and any(format.bits <= self.target.kernel_bits for format in wanted)
            and all(isinstance(variable.quantizer, ActivationQuantizer) for variable in op.inputs)
        )

    def _quantize_output(self, op: Operation) -> None:
        output = op.output
        if (clamp := output.sole_consumer) and is_absorbable(clamp):
            output = clamp.output
        wanted = self.wanted.get(output, set())
        format = next(iter(wanted), Format())
        if len(wanted) != 1 or format.bits > self.target.kernel_bits or not self._only_layers_read(output):
            format = self._widened(format if len(wanted) == 1 else Format())
        self.graph.replace(output, self.graph._quantize(output, ActivationQuantizer(format)))

    def _only_layers_read(self, variable: Variable) -> bool:
        """Whether a narrow format here would touch nothing but the layers that ask for it."""
        return not variable.is_output and all(
            all(map(self._static_format, self.layers[op]))
            if op in self.layers
            else passes_scale(op) and all(map(self._only_layers_read, op.outputs))
            for op in variable.consumers
        )

    def _quantize_layer(self, layer: Layer) -> None:
        scheme, op = self.schemes[layer], layer.op
        weights = WeightQuantizer(scheme.weights, layer.weight.shape, layer.weight_axis, self._limits_pairs(layer))
        # A table has its own quantizer, so that a tied layer can be refined without it.
        op.set_input(
            layer.weight_port,
            self._once(layer.weight, weights, layer.kind == "embedding", weights.axis, weights.paired),
        )
        if format := self._static_format(layer):
            source = layer.input.quantizer
            if not isinstance(source, ActivationQuantizer) or source.format != format:
                self._quantize_input(layer, ActivationQuantizer(format))
        elif dynamic := scheme.activations or self.target.weight_only_input(layer.kind, scheme.weights):
            op.set_input(layer.input_port, self._once(layer.input, DynamicQuantizer(dynamic)))
        if layer.bias and layer.bias.is_parameter and layer.bias.shape == (layer.channels,):
            quantize_bias(layer, layer.bias, integer=self._has_kernel(layer))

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


def quantize_bias(layer: Layer, bias: Variable, *, integer: bool) -> None:
    sources = (layer.input.quantizer, layer.weight_quantizer) if integer else None
    quantizer: Quantizer = BiasQuantizer(layer.channels, sources)  # type: ignore[arg-type]
    layer.op.set_input("bias", layer.op.graph._quantize(bias, quantizer))


def is_absorbable(op: Operation) -> bool:
    """Whether `op` is a clamp that the range of a quantizer after it can stand in for."""
    if op.type != "clamp" or len(op.inputs) > 1:
        return op.type == "relu"
    return (-math.inf if op["min"] is None else op["min"]) <= 0 < (math.inf if op["max"] is None else op["max"])


def _check_parameters(graph: Graph, schemes: Mapping[Layer, Scheme]) -> None:
    quantized = {variable for layer in schemes for variable in (layer.weight, layer.bias)}
    floats = [v for v in graph.variables.values() if v.is_parameter and v.dtype.is_floating_point and v.value.numel()]
    peaks = torch.stack([torch.stack(variable.value.detach().aminmax()).abs().amax().double() for variable in floats])
    for variable, peak in zip(floats, peaks.tolist(), strict=True):
        if math.isnan(peak) or (math.isinf(peak) and variable in quantized):
            user = f", read by {locate(variable.consumers[0])}," if variable.consumers else ""
            raise FxqError(
                f"{variable.name!r}{user} holds {'NaN' if math.isnan(peak) else 'infinity'}. Repair the weights."
            )


def _prefer_channels_last(graph: Graph, schemes: Mapping[Layer, Scheme]) -> None:
    """PyTorch's convolutions are faster so, and their outputs take on the layout of the weights."""
    if not any(op.type in READS_STRIDES for op in graph.operations.values()):
        for layer in schemes:
            if layer.op.type == "conv2d":
                layer.weight.value = layer.weight.value.clone(memory_format=torch.channels_last)
