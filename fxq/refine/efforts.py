"""Which refinements each effort tries. A step stays only if it lowers the error on samples that it did not see."""

import os, time
from collections.abc import Callable

from fxq.calibration.calibrator import activation_sites, calibrate
from fxq.calibration.feeds import Feed
from fxq.calibration.fidelity import Judge
from fxq.calibration.sample import leading, pieces, samples_in
from fxq.ir.graph import Graph
from fxq.refine.bias_correction import correct_biases
from fxq.refine.equalization import equalize
from fxq.refine.error_feedback import round_with_feedback
from fxq.refine.smoothing import smooth

EFFORTS = ("fast", "balanced", "best")

Step = Callable[[Graph], bool]


def refine(graph: Graph, sample: list[Feed], effort: str, ranges: str | None, steps: int | None) -> tuple[Graph, float]:
    """The best graph that `effort` reaches from a calibrated one, and its SQNR."""
    if effort == "fast":
        return graph, Judge(graph, leading(sample, 2)).sqnr(graph)
    held_out, fitted = _split(graph, sample)
    judge = Judge(graph, held_out)
    sqnr = judge.sqnr(graph)
    print("start", sqnr)
    for name, step in _steps(fitted, effort, ranges, steps).items() if fitted else ():
        t = time.time()
        if step(trial := graph._fork()):
            t1 = time.time()
            reached = judge.sqnr(trial)
            print(f"{name} {reached:.2f} ({t1-t:.1f}+{time.time()-t1:.1f}s)", flush=True)
            if reached > sqnr:
                graph, sqnr = trial, reached
    return graph, sqnr


def _split(graph: Graph, sample: list[Feed]) -> tuple[list[Feed], list[Feed]]:
    total = sum(map(samples_in, sample))
    if len(sample) < 4:
        sample = [piece for feed in sample for piece in pieces(graph, feed, max(1, total // 4))]
    held_out = leading(sample, min(32, max(1, total // 4)))
    return held_out, sample[len(held_out) :]


def _steps(feeds: list[Feed], effort: str, ranges: str | None, steps: int | None) -> dict[str, Step]:
    def recalibrate(graph: Graph) -> bool:
        calibrate(graph, feeds, ranges=ranges or "mse")
        return bool(activation_sites(graph))

    return {
        "equalization": lambda graph: equalize(graph, feeds),
        "smoothing": lambda graph: smooth(graph, feeds),
        "MSE ranges": recalibrate,
        "error feedback": lambda graph: round_with_feedback(graph, feeds),
        "bias correction": lambda graph: correct_biases(graph, leading(feeds, 32)),
    }
