"""What was quantized, what was not, and why."""

import math
from collections import Counter, defaultdict

from fxq.export.kernels import kernel_of
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.ir.views import Variable
from fxq.numerics.quantizers import ActivationQuantizer, DynamicQuantizer
from fxq.targets.target import Target

_MOST_NAMES = 4
_NOTABLE_SHARE = 0.01
_KERNELS = {"integer": "on integer kernels", "packed": "on packed-weight kernels", "float": "computed in float"}


def summarize(graph: Graph, target: Target, sqnr: float | None) -> str:
    layers = all_layers(graph)
    quantized = [layer for layer in layers if layer.weight_quantizer]
    sizes = _sizes(graph)
    share = sum(sizes[weight] for weight in {layer.weight for layer in quantized}) / max(1, sum(sizes.values()))
    counts = f"{len(quantized)} of {len(layers)} layers quantized, {share:.1%} of the parameters"
    lines = [f"{graph.name} for {target.name}: {counts}"]
    lines += [f"  {count} x {text}" for text, count in Counter(_describe(layer, target) for layer in quantized).items()]

    lines += [f"Float ({reason}): {_some(names)}" for reason, names in float_parts(graph).items()]
    lines.append(f"Inputs: {', '.join(map(str, graph._signature.inputs))}")
    lines += graph._notes
    if sqnr is not None:
        lines.append(f"Output SQNR: {sqnr:.1f} dB on calibration samples")
    return "\n".join(lines)


def float_parts(graph: Graph) -> dict[str, list[str]]:
    """By reason, the layers and the large tensors that are not quantized."""
    layers, sizes = all_layers(graph), _sizes(graph)
    total = sum(sizes.values())
    reasons: dict[str, list[str]] = defaultdict(list)
    for layer in layers:
        if not layer.weight_quantizer:
            reasons[layer.op._node.meta.get("float_reason", "switched off")].append(layer.name)
    weights = {layer.weight for layer in layers}
    for variable, size in sizes.items():
        is_matrix = sum(length > 1 for length in variable.shape) > 1
        if variable not in weights and is_matrix and size > _NOTABLE_SHARE * total and variable.consumers:
            reasons[f"read by {variable.consumers[0].type}, which has no quantized form"].append(variable.name)
    return dict(reasons)


def _sizes(graph: Graph) -> dict[Variable, int]:
    return {v: math.prod(v.shape) for v in graph.variables.values() if v.is_parameter and v.dtype.is_floating_point}


def _describe(layer: Layer, target: Target) -> str:
    assert layer.weight_quantizer is not None
    text, source, kernel = (
        f"{layer.kind}, weights {layer.weight_quantizer.format}",
        layer.input.quantizer,
        kernel_of(layer, target),
    )
    if isinstance(source, ActivationQuantizer | DynamicQuantizer) and kernel != "packed":
        text += f", input {'dynamic ' * isinstance(source, DynamicQuantizer)}{source.format}"
    return text if layer.kind == "embedding" else f"{text}, {_KERNELS[kernel]}"


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
