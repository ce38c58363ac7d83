"""Telling the user, before they deploy it, that a result is bad."""

import warnings

from fxq.analysis.layer_errors import layer_sqnrs
from fxq.errors import AccuracyWarning
from fxq.execution.feeds import Feed
from fxq.execution.sample import leading
from fxq.ir.graph import Graph

LOWEST_GOOD_SQNR = 15.0
_MORE_EFFORT = {"fast": "effort='balanced', ", "balanced": "effort='best', "}


def warn_if_inaccurate(graph: Graph, sample: list[Feed], sqnr: float, effort: str) -> None:
    if sqnr >= LOWEST_GOOD_SQNR:
        return
    worst = layer_sqnrs(graph, leading(sample, 2))[:3]
    overrides = {name: "float" for name, _ in worst}
    message = (
        f"The quantized model is far from the float one: {sqnr:.1f} dB on calibration samples. The worst layers are "
        f"{', '.join(f'{name} ({own:.1f} dB)' for name, own in worst)}. Check the task's own score, and try "
        f"{_MORE_EFFORT.get(effort, '')}more bits, more typical batches, or overrides={overrides}."
    )
    warnings.warn(message, AccuracyWarning, stacklevel=6)
