"""Which layers hurt, and why."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxq._support.progress import showing_progress, track
from fxq._support.threads import exclusively
from fxq.analysis.advice import curve, measured_advice
from fxq.analysis.capture_check import AGAINST_THE_MODEL
from fxq.analysis.findings import Histogram, LayerReport
from fxq.analysis.report import Report
from fxq.analysis.sensitivity import errors_alone
from fxq.analysis.summary import float_parts
from fxq.api.quantized import QuantizedModel
from fxq.calibration.calibrator import Calibrator
from fxq.calibration.reservoir import Reservoir
from fxq.capture.batches import Select
from fxq.errors import FxqError
from fxq.execution.batches import Batch, samples_in
from fxq.execution.executor import Executor, Observers
from fxq.execution.figures import OutputError
from fxq.execution.gains import predicted_noise
from fxq.execution.meter import Error, ErrorMeter, compared, thinned
from fxq.execution.reference import Reference
from fxq.execution.sample import batches_from
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer
from fxq.ir.views import Operation, quantizer_node_of
from fxq.numerics.quantizers import StaticQuantizer
from fxq.planning.ownership import (
    quantized_layers,
    quantizer_nodes_by_layer,
    stored_quantizers,
)

_BINS = 48
_MOST_READ = 1024  # samples of an iterator or a loader, which may have no end
_MOST_KEPT = 1 << 13  # values of each tensor for each sample


@exclusively()
def analyze(
    quantized: QuantizedModel,
    batches: Iterable[Any],
    *,
    samples: int = 16,
    metric: Callable[[nn.Module], float] | None = None,
    inputs: Select | None = None,
    progress: bool | None = None,
) -> Report:
    """Measure the error that each layer causes at the model's output.

    Args:
        batches: as for `quantize`. Of an iterator or a loader, the first 1,024 samples are read.
        samples: how many to measure on, beside the loudest and the quietest. Each costs about one forward pass for
            each layer.
        metric: a function from a model to a score, where higher is better. It is called once for each layer, with
            only that layer quantized, and the layers are then ordered by it.
        inputs: a function from a batch to the model's arguments.
        progress: whether to draw a progress bar. By default, in terminals and notebooks.

    Returns:
        The layers, worst first, with advice.

    Raises:
        FxqError: if `quantized` is not a quantized model, or a batch does not fit it.
    """
    graph = graph_of(quantized)
    bound_batches = surveyed(graph, batches, samples, inputs)
    layers = quantized_layers(graph)
    nodes = quantizer_nodes_by_layer(graph)
    with showing_progress(progress):
        stored, of_weights = _stored_errors(graph, bound_batches, layers)
        groups = {op: stored[op] | {node._operator for node in nodes[op]} for op in layers}
        alone = of_weights | errors_alone(graph, bound_batches, {op: groups[op] for op in layers if nodes[op]})
        drops = _metric_drops(graph, groups, metric) if metric else {}
    advice = measured_advice(graph, bound_batches, noise := predicted_noise(graph, bound_batches))
    advice = advice if advice and advice.helps else None
    total, accumulated, values = _trace(graph, bound_batches, layers)
    errors = [*Reference(graph, bound_batches).measure(graph).errors, *of_capture(quantized)]
    reports = [
        LayerReport(
            name=name,
            kind=group[0].kind,
            position=position,
            alone=alone[op],
            accumulated=accumulated[op],
            # Weights are to blame if they cause half the noise, which is 3 dB.
            blame="weights" if of_weights[op].sqnr <= alone[op].sqnr + 3 else "activations",
            weight=_histogram(group[0].weight.value, group[0].weight_quantizer),
            input=_histogram(values[op][0], group[0].input.quantizer, values[op][1]) if op in values else None,
            drop=drops.get(op),
        )
        for position, (op, group) in enumerate(layers.items())
        for name in [op.module or op.name]
    ]
    reports.sort(key=lambda report: (-(report.drop or 0), report.alone.sqnr))
    fused = [
        f"{op.module or op.name}: {text}" for op in graph.operations.values() for text in op._origin.get("fused", ())
    ]
    return Report(
        graph.name,
        quantized.target,
        total,
        reports,
        float_parts(graph, quantized._backend._plan_for(graph)),
        fused,
        advice.overrides if advice else {},
        errors,
        str(advice or ""),
        curve(graph, noise, min(error.worst_db for error in errors)),
    )


def graph_of(quantized: object) -> Graph:
    if not isinstance(quantized, QuantizedModel):
        raise FxqError(
            f"This takes what fxq.quantize or fxq.prepare_qat returned, not a {type(quantized).__name__}. For a model "
            "with quantized submodules, pass one of its `parts`."
        )
    return quantized.graph


def of_capture(quantized: QuantizedModel) -> list[OutputError]:
    """What `quantize` found between the graph and the user's module, which is not at hand any more."""
    return [error for error in quantized.output_errors if error.name == AGAINST_THE_MODEL]


def surveyed(graph: Graph, batches: Iterable[Any], samples: int, inputs: Select | None) -> list[Batch]:
    """Batches that stand for the batches: so many typical samples, and the loudest and the quietest."""
    if type(samples) is not int or samples < 1:
        raise FxqError(f"samples must be a positive integer, not {samples!r}.")
    calibrator, reservoir = Calibrator(graph, "minmax"), Reservoir(fewest=samples, piece=min(8, samples))
    unread = math.inf if isinstance(batches, Sequence) else max(samples, _MOST_READ)
    for batch in batches_from(graph, batches, inputs):
        reservoir.add(graph, batch, calibrator.observe(batch))
        if (unread := unread - samples_in(batch)) <= 0:
            break
    calibrator.check_finite()
    return reservoir.sample(graph).survey(samples)


def _stored_errors(
    graph: Graph, batches: list[Batch], layers: Mapping[Operation, list[Layer]]
) -> tuple[dict[Operation, set[nn.Module]], dict[Operation, Error]]:
    """The quantizers of each layer's stored tensors that it answers for, and the error that they cause.

    A corrected bias counts only if it helps by itself. Otherwise it makes up for the errors of earlier layers.
    """
    groups = {(op, True): stored_quantizers(group) for op, group in layers.items()}
    for op, group in layers.items():
        if biases := {
            one.bias_quantizer for one in group if one.bias_quantizer and one.bias_quantizer.correction.any()
        }:
            groups[op, False] = groups[op, True] - biases
    errors = errors_alone(graph, batches, groups)
    best = {
        op: max((key for key in ((op, True), (op, False)) if key in errors), key=lambda key: errors[key].sqnr)
        for op in layers
    }
    return {op: groups[key] for op, key in best.items()}, {op: errors[key] for op, key in best.items()}


def _metric_drops(
    graph: Graph, groups: Mapping[Operation, set[nn.Module]], metric: Callable[[nn.Module], float]
) -> dict[Operation, float]:
    def score(acting: set[nn.Module]) -> float:
        fork = graph._fork()
        for node in (op for op in graph.operations.values() if op.quantizer and op.quantizer not in acting):
            fork.remove(fork.operations[node.name])
        with torch.no_grad():
            return float(metric(fork))

    in_float = score(set())
    return {op: in_float - score(group) for op, group in track(groups.items(), "Scoring layers")}


def _trace(
    graph: Graph, batches: list[Batch], layers: Mapping[Operation, list[Layer]]
) -> tuple[Error, dict[Operation, Error], dict[Operation, list[Tensor]]]:
    """The error at the outputs and after each layer, and a sample of each layer's float input with its extremes."""
    seen: dict[tuple[Operation, bool], list[Tensor]] = defaultdict(list)
    total, meters = ErrorMeter(), {op: ErrorMeter() for op in layers}
    values: dict[Operation, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    nodes = {op: node for op, group in layers.items() if (node := quantizer_node_of(group[0].input))}

    def observe_output(op: Operation, quantized: bool, result: Tensor, batch: Batch) -> None:
        seen[op, quantized].append(thinned(result, batch, _MOST_KEPT * samples_in(batch)))

    def observe_input(node: Operation, tensor: Tensor, batch: Batch) -> None:
        if (rows := batch.rows(tensor)).numel():
            values[node].append(
                (thinned(rows, Batch(()), _MOST_KEPT * samples_in(batch)).float(), torch.stack(rows.aminmax()))
            )

    def of_outputs(quantized: bool) -> Observers:
        return {op.output: functools.partial(observe_output, op, quantized) for op in layers}

    of_inputs = {node.output: functools.partial(observe_input, node) for node in nodes.values()}
    runs = (
        Executor(graph).run(batches, {**of_outputs(False), **of_inputs}),
        Executor(graph, quantized=True).run(batches, of_outputs(True)),
    )
    for wanted, actual, batch in zip(*runs, batches, strict=True):
        total.add(compared(graph, wanted, batch), compared(graph, actual, batch), weight=batch.weight)
        for op, meter in meters.items():
            meter.add([seen[op, False].pop(0)], [seen[op, True].pop(0)], weight=batch.weight)
    inputs = {op: list(map(torch.cat, zip(*values[node], strict=True))) for op, node in nodes.items() if values[node]}
    return total.error(), {op: meter.error() for op, meter in meters.items()}, inputs


def _histogram(values: Tensor, quantizer: nn.Module | None, extremes: Tensor | None = None) -> Histogram:
    """`extremes` are those of the tensor that `values` is a sample of."""
    values = values.detach()
    low, high = (float(end) for end in (values if extremes is None else extremes).aminmax())
    counts = values.float().cpu().histc(_BINS, low, high).long().tolist()
    counts[0], counts[-1] = max(1, counts[0]), max(1, counts[-1])
    if not isinstance(quantizer, StaticQuantizer):
        return Histogram(low, high, counts, (low, high), 0.0, f"dynamic {getattr(quantizer, 'format', '')}")
    (first, last), (below, above) = quantizer.limits(), quantizer.limits(margin=0.5)
    values = values.to(first.device)
    clipped = int(((values < below) | (values > above)).count_nonzero()) / values.numel()
    return Histogram(low, high, counts, (float(first.min()), float(last.max())), clipped, str(quantizer.format))
