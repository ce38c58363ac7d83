"""What was quantized, what was not, and why."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from fxq.analysis.float_regions import float_regions
from fxq.errors import some
from fxq.execution.figures import OutputError
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.ir.plan import Choice, Plan
from fxq.ir.views import Variable, passes_scale
from fxq.numerics.quantizers import ActivationQuantizer, DynamicQuantizer
from fxq.planning.backend import Backend
from fxq.planning.costs import latency, telling_shares
from fxq.planning.sizes import float_bytes, planned_bytes

_MOST_ERRORS = 8
_NOTABLE_SHARE = 0.01


def summarize(graph: Graph, sqnr: float | None, errors: Sequence[OutputError]) -> str:
    plan = graph.plan
    assert plan is not None
    layers = [layer for layer in all_layers(graph) if not layer.is_helper]
    quantized = [layer for layer in layers if layer.weight_quantizer]
    sizes = _sizes(graph)
    share = sum(sizes[weight] for weight in {layer.weight for layer in quantized}) / max(1, sum(sizes.values()))
    counts = f"{len(quantized)} of {len(layers)} layers quantized, {share:.1%} of the parameters"
    lines = [f"{graph.name} for {plan.backend.name}: {counts}"]
    lines += [
        f"  {count} x {text}"
        for text, count in Counter(_describe(layer, plan[layer.op]) for layer in quantized).items()
    ]
    weighted = {plan[layer.op].operations for layer in layers}
    groups = {choice.operations: choice.kernel for choice in plan.values() if choice.operations not in weighted}
    computing = (kernel for names, kernel in groups.items() if not passes_scale(graph.operations[names[0]]))
    if kernels := Counter(filter(None, computing)):
        lines.append(f"  between them: {', '.join(f'{count} x {name}' for name, count in kernels.items())}")
    lines += [f"Float ({reason}): {some(names)}" for reason, names in float_parts(graph, plan).items()]
    lines += describe_float_regions(graph, plan)
    lines.append(_expected(graph))
    lines.append(f"Inputs: {', '.join(map(str, graph._signature.inputs))}")
    lines += graph._notes
    if sqnr is not None:
        lines.append(f"Output SQNR: {sqnr:.1f} dB on calibration samples")
    worst = sorted(errors, key=lambda error: error.worst_db)
    if len(worst) > 1 or any(error.agreement is not None or error.is_far for error in worst):
        lines += [f"  {error}" for error in worst[:_MOST_ERRORS]]
        lines += [f"  ... and {len(worst) - _MOST_ERRORS} better ones"] * (len(worst) > _MOST_ERRORS)
    return "\n".join(lines)


def float_parts(graph: Graph, plan: Plan[Backend]) -> dict[str, list[str]]:
    """By reason, the layers and the large tensors that are not quantized."""
    layers, sizes = all_layers(graph), _sizes(graph)
    total = sum(sizes.values())
    reasons: dict[str, list[str]] = defaultdict(list)
    for layer in layers:
        if not (layer.weight_quantizer or layer.is_helper):
            reasons[str(plan[layer.op].reason)].append(layer.name)
    weights = {layer.weight for layer in layers}
    for variable, size in sizes.items():
        is_matrix = sum(length > 1 for length in variable.shape) > 1
        if variable not in weights and is_matrix and size > _NOTABLE_SHARE * total and variable.consumers:
            reasons[f"read by {variable.consumers[0].type}, which has no quantized form"].append(variable.name)
    return dict(reasons)


def describe_float_regions(graph: Graph, plan: Plan[Backend]) -> list[str]:
    """A line for each kind of region. A round trip converts integers to float and back."""
    places: dict[str, list[str]] = defaultdict(list)
    has_integers = any(used and used.kind == "activation" for choice in plan.values() for used in choice.inputs)
    for operations, is_round_trip in float_regions(graph, plan) if has_integers else ():
        kind = f"{'Round trip to float' if is_round_trip else 'In float'} for {some(op.type for op in operations)}"
        places[kind].append(operations[0].module or operations[0].name)
    return [f"{kind}, {len(names)} x: at {some(names, 2)}" for kind, names in places.items()]


def _expected(graph: Graph) -> str:
    size = f"{planned_bytes(graph) / 1e6:.3g} MB, {planned_bytes(graph) / float_bytes(graph):.2f} of float's size"
    return f"Expected: {size}" + (f" and {latency(graph):.2f} of its latency" if telling_shares(graph) else "")


def _sizes(graph: Graph) -> dict[Variable, int]:
    return {v: math.prod(v.shape) for v in graph.variables.values() if v.is_parameter and v.dtype.is_floating_point}


def _describe(layer: Layer, choice: Choice) -> str:
    assert layer.weight_quantizer is not None
    text, source = f"{layer.kind}, weights {layer.weight_quantizer.format}", layer.input.quantizer
    if not isinstance(source, ActivationQuantizer | DynamicQuantizer):
        return text if layer.kind == "embedding" else f"{text}, computed in float"
    if source.format.has_integer_blocks:
        return f"{text}, {'on packed-weight kernels' if choice.kernel else 'computed in float'}"
    text += f", input {'dynamic ' * isinstance(source, DynamicQuantizer)}{source.format}"
    kernels = "integer" if source.format.element.is_uniform else f"FP{source.format.bits}"
    return f"{text}, on {kernels} kernels" if choice.kernel else f"{text}, computed in float ({choice.reason})"
