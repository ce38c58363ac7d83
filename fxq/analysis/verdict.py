"""Telling the user, before they deploy it, that a result is bad or that its figure is in doubt."""

from collections.abc import Sequence

from fxq.analysis.layer_errors import layer_sqnrs
from fxq.errors import warn
from fxq.execution.feeds import Feed
from fxq.execution.figures import OutputError, worst_of
from fxq.execution.padding import may_be_mask
from fxq.execution.sample import leading, samples_in
from fxq.ir.graph import Graph

_MORE_EFFORT = {"fast": "effort='balanced', ", "balanced": "effort='best', "}


def warn_if_inaccurate(graph: Graph, sample: list[Feed], errors: Sequence[OutputError], effort: str) -> None:
    if not (error := worst_of(errors)).is_far:
        return
    worst = layer_sqnrs(graph, leading(sample, 2))[:3]
    overrides = {name: "float" for name, _ in worst}
    warn(
        f"The quantized model is far from the float one on calibration samples ({error}). The worst layers are "
        f"{', '.join(f'{name} ({own:.1f} dB)' for name, own in worst)}. Check the task's own score, and try "
        f"{_MORE_EFFORT.get(effort, '')}more bits, more typical batches, or overrides={overrides}."
        + " If that output does not matter, name those that do with outputs=."
        * (len(graph.outputs) > 1)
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
