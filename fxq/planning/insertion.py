"""Inserting the quantizers that a plan calls for."""

from typing import Any

import torch

from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers, layers_of
from fxq.ir.plan import Plan, Quantization
from fxq.ir.views import Operation, Variable, quantizer_node_of
from fxq.numerics.formats import Format
from fxq.numerics.quantizers import ActivationQuantizer, BiasQuantizer, DynamicQuantizer, Quantizer, WeightQuantizer
from fxq.planning.masks import MASKED, only_softmax_reads
from fxq.rewrite.identities import READS_STRIDES

_NEGLIGIBLE = 1e-9  # such a constant guards a division. It becomes zero, since no kernel takes so fine a grid


def insert_quantizers(graph: Graph, plan: Plan[Any]) -> None:
    """Into the float graph that `plan` was made for. They have no scales until they are calibrated."""
    graph.requires_grad_(False)
    prefer_channels_last(graph)
    shared: dict[tuple[object, ...], Variable] = {}

    def quantized(variable: Variable, wanted: Quantization, layer: Layer | None = None) -> Variable:
        """All readers that want `variable` in the same way share one quantizer."""
        if Quantization.of(variable.quantizer) == wanted:
            return variable
        # A table has a quantizer to itself, so that a tied layer can be refined without it.
        key = variable, wanted, layer and (layer.kind == "embedding", layer.weight_axis, wanted.paired)
        if key not in shared:
            shared[key] = graph._quantize(variable, _quantizer(variable, wanted, layer))
        return shared[key]

    for op in list(graph.operations.values()):
        choice, weights = plan[op], {layer.weight_port: layer for layer in layers_of(op)}
        for port in dict.fromkeys([*weights, *range(len(choice.inputs))]):
            if (wanted := choice.inputs[port]) and Quantization.of(op.inputs[port].quantizer) != wanted:
                op.set_input(port, quantized(op.inputs[port], wanted, weights.get(port)))
        if choice.output:
            graph.replace(op.output, result := graph._quantize(op.output, _quantizer(op.output, choice.output)))
            if choice.shares_scale:
                _share_scale([graph.operations[name] for name in choice.operations], result)
    for name, wanted in plan.outputs.items():
        graph._replace_output(graph.outputs[name], quantized(graph.outputs[name], wanted))
    for layer in all_layers(graph):  # last, since sharing a scale replaces quantizers
        if layer.weight_quantizer and layer.bias and layer.bias.is_parameter and layer.bias.shape == (layer.channels,):
            quantize_bias(layer, layer.bias, plan[layer.op].bias_bits)
    graph._has_integer_outputs = bool(plan.outputs)
    graph._adopt(plan)


def without_quantizers(graph: Graph) -> Graph:
    """The float reference. It shares its tensors with `graph`."""
    plain = graph._fork()
    plain._adopt(None)
    plain._has_integer_outputs = False
    for op in list(plain.operations.values()):
        if op.quantizer:
            plain.remove(op)
    return plain


def quantize_bias(layer: Layer, bias: Variable, bits: int | None) -> None:
    """Without `bits` it stays float, but can still be corrected."""
    sources = (layer.input.quantizer, layer.weight_quantizer) if bits else None
    quantizer: Quantizer = BiasQuantizer(layer.channels, sources, bits or 32)  # type: ignore[arg-type]
    layer.op.set_input("bias", layer.op.graph._quantize(bias, quantizer))


def prefer_channels_last(graph: Graph) -> None:
    """PyTorch's convolutions are faster so, and their outputs take on the layout of the weights."""
    if not any(op.type in READS_STRIDES for op in graph.operations.values()):
        for layer in all_layers(graph):
            if layer.op.type == "conv2d" and layer.weight.is_parameter:
                layer.weight.value = layer.weight.value.clone(memory_format=torch.channels_last)


def _quantizer(variable: Variable, wanted: Quantization, layer: Layer | None = None) -> Quantizer:
    if wanted.kind == "activation":
        return ActivationQuantizer(wanted.format, wanted.fixed)
    if wanted.kind == "dynamic":
        return DynamicQuantizer(wanted.format)
    if layer is None:
        return _constant_quantizer(variable, wanted.format)
    return WeightQuantizer(wanted.format, variable.shape, layer.weight_axis, wanted.paired)


def _constant_quantizer(constant: Variable, format: Format) -> WeightQuantizer:
    """For an operand that is no layer's weight. Its range needs no calibration."""
    quantizer = WeightQuantizer(format, constant.shape, 0).to(constant.graph.device)
    quantizer.set_range(*constant_range(constant.value, is_mask=only_softmax_reads(constant)))
    return quantizer


def constant_range(values: torch.Tensor, *, is_mask: bool) -> tuple[torch.Tensor, torch.Tensor]:
    low, high = (values.clamp(min=MASKED) if is_mask else values).detach().aminmax()
    return low, high.where(values.abs().amax() > _NEGLIGIBLE, 1.0)


def _share_scale(group: list[Operation], output: Variable) -> None:
    """Give a kernel's inputs the quantizer of its output. One with another kind of range is quantized once more."""
    graph, node, shared = output.graph, output.producer, output.quantizer
    assert node is not None and isinstance(shared, ActivationQuantizer)
    for op in (op for op in group if not layers_of(op)):
        for port in range(len(op.inputs)):
            if (source := op.inputs[port].quantizer) is None or op.inputs[port].producer in group:
                continue
            if not isinstance(source, ActivationQuantizer) or source.fixed or source.format != shared.format:
                op.set_input(port, graph._quantize(op.inputs[port], ActivationQuantizer(shared.format)))
            graph._share(quantizer_node_of(op.inputs[port]), node)
