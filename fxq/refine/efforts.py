"""Which refinements each effort tries. A step stays only if it lowers the error on samples that it did not see."""

import logging
from collections.abc import Callable, Iterator

from fxq.calibration.calibrator import activation_sites, calibrate
from fxq.calibration.feeds import Feed
from fxq.calibration.fidelity import Judge
from fxq.calibration.sample import leading, pieces, samples_in
from fxq.ir.graph import Graph
from fxq.refine.bias_correction import correct_biases
from fxq.refine.equalization import equalize
from fxq.refine.error_feedback import round_with_feedback
from fxq.refine.learned_rounding import DEFAULT_STEPS, learn_rounding
from fxq.refine.smoothing import smooth

EFFORTS = ("fast", "balanced", "best")

_MOST_HELD_OUT = 32
_log = logging.getLogger("fxq")

Step = Callable[[Graph], bool]


def refine(graph: Graph, sample: list[Feed], effort: str, ranges: str | None, steps: int | None) -> float:
    """Improve a calibrated graph in place, and return its SQNR."""
    if effort == "fast":
        return Judge(graph, leading(sample, 2)).sqnr(graph)
    held_out, fitted = _split(graph, sample)
    judge = Judge(graph, held_out)
    sqnr, kept = judge.sqnr(graph), []
    if not fitted:
        graph._notes.append("Not refined: that takes at least two samples, one of them to check the result.")
        return sqnr
    _log.debug("calibrated: %.2f dB", sqnr)
    for name, step in _steps(graph, fitted, effort, ranges, steps or DEFAULT_STEPS):
        if step(trial := graph._fork()):
            _log.debug("%s: %.2f dB", name, reached := judge.sqnr(trial))
            if reached > sqnr:
                graph._become(trial)
                sqnr = reached
                kept.append(name)
    graph._notes.append(f"Refined by {', '.join(kept)}." if kept else "No refinement lowered the error.")
    return sqnr


def _split(graph: Graph, sample: list[Feed]) -> tuple[list[Feed], list[Feed]]:
    total = sum(map(samples_in, sample))
    if len(sample) < 4:
        sample = [piece for feed in sample for piece in pieces(graph, feed, max(1, total // 4))]
    held_out = leading(sample, min(_MOST_HELD_OUT, max(1, total // 4)))
    return held_out, sample[len(held_out) :]


def _steps(graph: Graph, feeds: list[Feed], effort: str, ranges: str | None, steps: int) -> Iterator[tuple[str, Step]]:
    def with_own_ranges(stage: Callable[[Graph, list[Feed]], bool]) -> Step:
        """These stages leave min-max ranges, which the user may have chosen against."""

        def step(trial: Graph) -> bool:
            if (changed := stage(trial, feeds)) and ranges not in (None, "minmax"):
                calibrate(trial, feeds, ranges=str(ranges))
            return changed

        return step

    def clip(trial: Graph) -> bool:
        calibrate(trial, feeds, ranges="mse")
        return True

    yield "equalization", with_own_ranges(equalize)
    yield "smoothing", with_own_ranges(smooth)
    if ranges is None and activation_sites(graph):
        yield "MSE ranges", clip
    yield "error feedback", lambda trial: round_with_feedback(trial, feeds)
    yield "bias correction", lambda trial: correct_biases(trial, leading(feeds, 32))
    if effort == "best":
        yield "learned rounding", lambda trial: learn_rounding(trial, feeds, steps=steps)
