"""Telling the user, before they deploy it, that a result is bad or that its figure is in doubt."""

import math
from collections import defaultdict
from collections.abc import Sequence

from fxq.analysis.advice import measured_advice
from fxq.calibration.calibrator import activation_quantizer_nodes
from fxq.calibration.reservoir import Sample
from fxq.errors import SpeedWarning, warn
from fxq.execution.batches import Batch, samples_in
from fxq.execution.figures import OutputError, worst_of
from fxq.execution.gains import predicted_noise
from fxq.execution.meter import counted_outputs
from fxq.execution.padding import may_be_mask
from fxq.ir.graph import Graph
from fxq.planning.costs import latency, telling_shares
from fxq.planning.ownership import quantized_layers, quantizer_nodes_by_layer, stored_quantizers

_ADVISING_SAMPLES = 16
_MORE_EFFORT = {"fast": "effort='balanced', ", "balanced": "effort='best', "}


def warn_if_inaccurate(graph: Graph, sample: Sample, errors: Sequence[OutputError], effort: str) -> None:
    error, outputs = worst_of(errors), counted_outputs(graph, list(graph.outputs))
    selects = all(None in output.shape for _, output, _ in outputs)
    if error.worst_db == math.inf and selects and not any(one.choices for one in errors) and quantized_layers(graph):
        graph._notes.append(note := "The model selects nothing in the samples that judge it, so its error is unknown.")
        warn(f"{note} Calibrate on inputs in which it finds something.")
    if not error.is_far:
        return
    noise, shares = predicted_noise(graph, sample.typical), defaultdict[str, float](float)
    layers = quantized_layers(graph)
    for op, nodes in quantizer_nodes_by_layer(graph).items():
        quantizers = stored_quantizers(layers[op]) | {node._operator for node in nodes}
        shares[op.module or op.name] += sum(noise[quantizer] for quantizer in quantizers) / (sum(noise.values()) or 1)
    names = sorted(shares, key=shares.__getitem__, reverse=True)[:3]
    worst = ", ".join(f"{name} ({shares[name]:.0%})" for name in names if shares[name] >= 0.01)
    advice = measured_advice(graph, sample.survey(_ADVISING_SAMPLES), noise)
    warn(
        f"The quantized model is far from the float one on calibration samples ({error}). "
        + (f"The worst layers are {worst}, by their estimated share of the error. " if worst else "")
        + (f"As measured, {advice}. " if advice else "")
        + f"Check the task's own score. These may help: {_MORE_EFFORT.get(effort, '')}more bits, min_sqnr=, more "
        "typical batches."
        + " If that output does not matter, name those that do with outputs=."
        * (len(graph.outputs) > 1)
    )


def warn_if_slower(graph: Graph) -> None:
    """For a scheme that the user has named, and a runtime whose costs are known."""
    if activation_quantizer_nodes(graph) and telling_shares(graph) and latency(graph) >= 1:
        warn(
            "By its expected cost, this model will be no faster than in float. Measure it with fxq.verify, or leave "
            "out scheme=, so that fxq chooses one.",
            SpeedWarning,
        )


def warn_if_constant(graph: Graph, sample: list[Batch]) -> None:
    """Ranges from such data fit nothing else, and the error measured on it says nothing."""
    constant, floats = [], []
    for name, tensors in zip(graph.inputs, zip(*(batch.inputs for batch in sample), strict=True), strict=True):
        if "mask" in name.lower() or not all(tensor.numel() for tensor in tensors) or may_be_mask(name, tensors[0]):
            continue
        first = tensors[0][:1] if tensors[0].dim() else tensors[0]
        is_repeated = all(other.shape[1:] == first.shape[1:] and (other == first).all() for other in tensors)
        is_uniform = first.numel() > 1 and all((other == first.flatten()[0]).all() for other in tensors)
        constant.append(name if is_uniform or (is_repeated and sum(map(samples_in, sample)) > 1) else None)
        floats += [name] * (is_uniform and first.is_floating_point())
    if names := constant if all(constant) else floats:
        graph._notes.append(note := f"The calibration data is constant in {', '.join(map(repr, names))}.")
        warn(f"{note} Other values may be clipped, and the measured error does not show that. Calibrate on real data.")
