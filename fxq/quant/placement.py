"""Where quantizers go, edge by edge.

A layer's input is quantized. Its output is only where the kernel needs that. Other operators run on integers when all
they read is quantized already and a layer wants their result. So a CNN stays integer, while a transformer's residual
stream, norms and softmax stay float, as does a tail that mixes ranges.
"""

import dataclasses
import math
from collections.abc import Mapping

import torch

from fxq.errors import FxqError
from fxq.ir.float32 import compute_in_float32
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.ir.operators import CLAMPS, CONVOLUTIONS
from fxq.ir.views import Operation, Variable, clamp_bounds, locate, passes_scale, site_of
from fxq.numerics.formats import Format
from fxq.numerics.quantizers import ActivationQuantizer, BiasQuantizer, DynamicQuantizer, Quantizer, WeightQuantizer
from fxq.quant.overrides import Overrides, resolve_overrides
from fxq.quant.selection import select_schemes
from fxq.rewrite.identities import READS_STRIDES
from fxq.targets.runtimes import target_from
from fxq.targets.schemes import Scheme
from fxq.targets.target import Target


def place(
    graph: Graph,
    *,
    target: str | Target = "onnxruntime",
    scheme: str | Scheme = "w8a8",
    overrides: Overrides | None = None,
) -> None:
    """Insert quantizers into a normalized graph. They have no scales until `calibrate`."""
    runtime = target_from(target)
    place_with(graph, runtime, scheme, resolve_overrides(graph, overrides, runtime), for_training=False)


def place_with(
    graph: Graph,
    target: Target,
    scheme: str | Scheme,
    overridden: Mapping[Operation, Scheme | None],
    *,
    for_training: bool,
) -> None:
    if any(op.quantizer for op in graph.operations.values()):
        raise FxqError(f"{graph.name} is already quantized. Start again from the float model.")
    schemes = select_schemes(graph, target, target._scheme(scheme), overridden)
    _check_parameters(graph, schemes)
    if target.static_graph and (loop := next((op for op in graph.operations.values() if op.subgraphs), None)):
        raise FxqError(
            f"The target {target.name!r} runs no control flow, as in {locate(loop)}. Quantize the parts around it with "
            "submodules=[...]."
        )
    compute_in_float32(graph)
    graph.requires_grad_(False)
    prefer_channels_last(graph)
    _Placer(graph, target, schemes, {op for op, choice in overridden.items() if choice is None}, for_training).run()


def without_quantizers(graph: Graph) -> Graph:
    """The float reference. It shares its tensors with `graph`."""
    plain = graph._fork()
    for op in list(plain.operations.values()):
        if op.quantizer:
            plain.remove(op)
    return plain


class _Placer:
    def __init__(
        self,
        graph: Graph,
        target: Target,
        schemes: Mapping[Layer, Scheme],
        kept_float: set[Operation],
        for_training: bool,
    ) -> None:
        self.graph, self.target, self.schemes, self.kept_float = graph, target, schemes, kept_float
        self.for_training = for_training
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
            # Smoothing must not come between a kernel and its quantizers.
            op._node.meta["requantizes"] = self._writes_integers(op)
            if op._node.meta["requantizes"]:
                self._quantize_output(op)
            elif op.type == "add" and self.target.quantizes_skips and op not in self.kept_float:
                self._quantize_skip(op)
        for layer in self.schemes:  # last, since sharing a scale replaces quantizers
            # Smoothing reads this, as it may add a bias.
            bits = self.target.bias_bits if self._has_kernel(layer) else None
            layer.op._node.meta["bias_bits"] = bits
            if layer.bias and layer.bias.is_parameter and layer.bias.shape == (layer.channels,):
                quantize_bias(layer, layer.bias, bits)

    def _static_format(self, layer: Layer) -> Format | None:
        return None if self.schemes[layer].dynamic else self.schemes[layer].activations

    def _has_kernel(self, layer: Layer) -> bool:
        activations = self._static_format(layer)
        return activations is not None and self.target._has_kernel(layer.kind, self.schemes[layer].weights, activations)

    def _may_saturate(self, layer: Layer) -> bool:
        weights, activations = self.schemes[layer].weights, self.schemes[layer].activations
        return activations is not None and self.target._may_saturate(layer, weights, activations)

    def _note_demand(self, op: Operation) -> None:
        """Record in which formats the operations downstream want the inputs of `op`."""
        wanted = {format for output in op.outputs for format in self.wanted.get(output, ())}
        for layer in self.layers.get(op, ()):
            if format := self._static_format(layer):
                self.wanted.setdefault(layer.input, set()).add(format)
        if wanted and (passes_scale(op) or op.type in (*CLAMPS, *self.target.fused_activations)):
            self.wanted.setdefault(op.inputs[0], set()).update(wanted)
        elif wanted and self._has_integer_form(op):
            for variable in op.inputs:
                self.wanted.setdefault(variable, set()).update(self._widened(format) for format in wanted)

    def _widened(self, format: Format) -> Format:
        """Between kernels, where no layer asks for fewer, a tensor has at least 8 bits."""
        bits = min(max(8, format.bits), self.target.kernel_bits)
        return dataclasses.replace(format, bits=bits, exponent_bits=0)

    def _has_integer_form(self, op: Operation) -> bool:
        if op.type not in self.target.integer_operators or op in self.kept_float:
            return False
        if op.type in ("add", "sub", "mul"):
            return len(op.inputs) == 2 and op.attrs.get("alpha", 1) == 1
        if op.type == "avg_pool2d":  # the kernel miscounts the border of these
            return not op["ceil_mode"] and op["divisor_override"] is None
        return op.type != "adaptive_avg_pool2d" or op["output_size"] == [1, 1]

    def _requantizes(self, layer: Layer) -> bool:
        # One scale fits a patch embedding badly: most patches are faint, and a norm then amplifies their noise.
        # Checkpoints of training hold that scale, so there it stays.
        writes_floats = self.target._may_unfold(layer) and not (self.wanted.get(layer.op.output) or self.for_training)
        return layer.kind in self.target.requantizing_layers and self._has_kernel(layer) and not writes_floats

    def _writes_integers(self, op: Operation) -> bool:
        if op in self.layers:
            return any(map(self._requantizes, self.layers[op]))
        wanted = self.wanted.get(op.output, set())
        return (
            self._has_integer_form(op)
            and any(format.bits <= self.target.kernel_bits and not format.exponent_bits for format in wanted)
            and all(isinstance(variable.quantizer, ActivationQuantizer) for variable in op.inputs)
        )

    def _quantize_output(self, op: Operation) -> None:
        output = op.output
        fixed = self.target.fixed_ranges.get(op.type)
        if not fixed and (activation := output.sole_consumer) and self._is_fused(activation):
            output = activation.output
        wanted = self.wanted.get(output, set())
        format = next(iter(wanted)) if len(wanted) == 1 else self._input_format(op)
        is_shared = op.type in self.target.shared_scale_operators
        if len(wanted) != 1 or format.bits > self.target.kernel_bits or not self._only_layers_read(output):
            format = self._widened(format)
        quantized = self.graph._quantize(output, ActivationQuantizer(format, fixed))
        self.graph.replace(output, quantized)
        if is_shared:
            self._share_scale(op, quantized)

    def _input_format(self, op: Operation) -> Format:
        sources = (variable.quantizer for variable in op.inputs)
        return next(source.format for source in sources if isinstance(source, ActivationQuantizer))

    def _is_fused(self, op: Operation) -> bool:
        is_allowed = op.type in self.target.fused_activations and op not in self.kept_float
        return is_allowed and (op.type not in CLAMPS or _keeps_zero(op))

    def _share_scale(self, op: Operation, output: Variable) -> None:
        """An input on a grid of another kind is quantized once more."""
        site, shared = output.producer, output.quantizer
        assert site is not None and isinstance(shared, ActivationQuantizer)
        for port, variable in enumerate(op.inputs):
            source = variable.quantizer
            if not isinstance(source, ActivationQuantizer) or source.fixed or source.format != shared.format:
                op.set_input(port, self.graph._quantize(variable, ActivationQuantizer(shared.format)))
            self.graph._share(site_of(op.inputs[port]), site)  # type: ignore[arg-type]

    def _quantize_skip(self, add: Operation) -> None:
        """Quantize the input of a residual addition that does not come from the convolution that absorbs it."""
        if len(add.inputs) != 2 or add.inputs[0].shape != add.inputs[1].shape:
            return
        for branch, port in zip(add.inputs, (1, 0), strict=True):
            producer, skip = branch.producer, add.inputs[port]
            layers = self.layers.get(producer, ()) if producer and producer.type in CONVOLUTIONS else ()
            if layers and branch.sole_consumer and self._has_kernel(layers[0]) and not skip.is_constant:
                if not skip.quantizer and skip.dtype == branch.dtype:
                    format = self._input_format(layers[0].op)
                    add.set_input(port, self._once(skip, ActivationQuantizer(format)))
                return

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
        # A filter on raw pixels is smooth, so the limit on pairs would cost it a whole bit. Unless error feedback makes
        # up for that, export stores it unsigned, for a slower kernel.
        op._node.meta["may_saturate"] = may_saturate = self._may_saturate(layer)
        weights = WeightQuantizer(
            scheme.weights, layer.weight.shape, layer.weight_axis, may_saturate and not layer.reads_pixels
        )
        # A table has its own quantizer, so that a tied layer can be refined without it.
        op.set_input(
            layer.weight_port,
            self._once(layer.weight, weights, layer.kind == "embedding", weights.axis, weights.paired),
        )
        if format := self._static_format(layer):
            source = layer.input.quantizer
            if not isinstance(source, ActivationQuantizer) or source.format != format:
                self._quantize_input(layer, ActivationQuantizer(format))
        elif dynamic := scheme.activations or self.target._weight_only_input(layer.kind, scheme.weights):
            op.set_input(layer.input_port, self._once(layer.input, DynamicQuantizer(dynamic)))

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


def _keeps_zero(clamp: Operation) -> bool:
    """Whether the range of a quantizer, which always holds zero, can stand in for `clamp`."""
    bounds = clamp_bounds(clamp)
    return bounds is not None and bounds[0] <= 0 < bounds[1]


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


def prefer_channels_last(graph: Graph) -> None:
    """PyTorch's convolutions are faster so, and their outputs take on the layout of the weights."""
    if not any(op.type in READS_STRIDES for op in graph.operations.values()):
        for layer in all_layers(graph):
            if layer.op.type == "conv2d" and layer.weight.is_parameter:
                layer.weight.value = layer.weight.value.clone(memory_format=torch.channels_last)
