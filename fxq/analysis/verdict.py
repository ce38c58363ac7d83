"""Telling the user, before they deploy it, that a result is bad or that its figure is in doubt."""

from collections import Counter
from collections.abc import Sequence

from fxq.analysis.advice import measured_advice
from fxq.calibration.calibrator import activation_sites
from fxq.calibration.reservoir import Sample
from fxq.errors import SpeedWarning, warn
from fxq.execution.feeds import Feed, samples_in
from fxq.execution.figures import OutputError, worst_of
from fxq.execution.padding import may_be_mask
from fxq.ir.graph import Graph
from fxq.passes.rescue import noise_by_move
from fxq.planning.costs import expected_costs

_ADVISING_SAMPLES = 16
_LEAST_TELLING_COST = 1e8  # products, or a millisecond; below that, the runtime's overhead decides
_MORE_EFFORT = {"fast": "effort='balanced', ", "balanced": "effort='best', "}


def warn_if_inaccurate(graph: Graph, sample: Sample, errors: Sequence[OutputError], effort: str) -> None:
    if not (error := worst_of(errors)).is_far:
        return
    noise = noise_by_move(graph, sample.typical)
    shares = Counter[str]()
    for move, own in noise.items():
        shares.update({op.module or op.name: own / len(move) / (sum(noise.values()) or 1) for op in move})
    worst = ", ".join(f"{name} ({share:.0%})" for name, share in shares.most_common(3) if share >= 0.01)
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


def warn_if_no_faster(graph: Graph) -> None:
    """For a model whose activations are quantized, which is done for speed, and a runtime whose costs are known."""
    if not ((plan := graph.plan) and getattr(plan.backend, "runs_here", False) and activation_sites(graph)):
        return
    planned, in_float = expected_costs(graph, plan)
    if planned >= in_float > _LEAST_TELLING_COST:
        graph._notes.append(note := "By a rough estimate, this model will be no faster than in float.")
        warn(
            f"{note} Its summary lists what runs in float. Measure it with fxq.verify; for size alone, use 'w8'.",
            SpeedWarning,
        )


def warn_if_constant(graph: Graph, sample: list[Feed]) -> None:
    """Ranges from such data fit nothing else, and the error measured on it says nothing."""
    constant, floats = [], []
    for name, tensors in zip(graph.inputs, zip(*(feed.inputs for feed in sample), strict=True), strict=True):
        if "mask" in name.lower() or not all(own.numel() for own in tensors) or may_be_mask(name, tensors[0]):
            continue
        first = tensors[0][:1] if tensors[0].dim() else tensors[0]
        is_repeated = all(own.shape[1:] == first.shape[1:] and (own == first).all() for own in tensors)
        is_uniform = first.numel() > 1 and all((own == first.flatten()[0]).all() for own in tensors)
        constant.append(name if is_uniform or (is_repeated and sum(map(samples_in, sample)) > 1) else None)
        floats += [name] * (is_uniform and first.is_floating_point())
    if names := constant if all(constant) else floats:
        graph._notes.append(note := f"The calibration data is constant in {', '.join(map(repr, names))}.")
        warn(f"{note} Other values may be clipped, and the measured error does not show that. Calibrate on real data.")
