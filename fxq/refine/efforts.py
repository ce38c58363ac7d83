"""Which refinements each effort tries. A step stays only if it lowers the error on samples that it did not see."""

import dataclasses
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fxq._support.distributed import is_merging
from fxq.calibration.calibrator import Clipper, activation_sites, calibrate
from fxq.calibration.feeds import Feed
from fxq.calibration.fidelity import Judge
from fxq.calibration.sample import leading, pieces, samples_in
from fxq.ir.graph import Graph
from fxq.ir.layers import all_layers
from fxq.numerics.quantizers import DynamicQuantizer, GridQuantizer
from fxq.refine.bias_correction import correct_biases
from fxq.refine.equalization import axes_to_equalize, equalize_with
from fxq.refine.error_feedback import round_while_watching, round_with_feedback
from fxq.refine.learned_rounding import DEFAULT_STEPS, learn_rounding
from fxq.refine.profiling import Profiler
from fxq.refine.smoothing import axes_to_smooth, smooth_with

EFFORTS = ("fast", "balanced", "best")

_MOST_HELD_OUT = 32
_ENOUGH_TO_JUDGE = 16  # samples, if each has many outputs
_ENOUGH_AT_8_BITS, _ENOUGH_BELOW_8_BITS = 64, 128  # samples, for covariances and histograms
# Until weights are rounded with care, their error hides what a step does for activations. Such a step is judged
# together with the rounding, unless by itself it loses more than this many dB.
_CREDIT = 1.5
_FEWEST_STEADY_VALUES = 256  # for each sample; with fewer, as in a few logits, chance decides a comparison
_log = logging.getLogger("fxq")


@dataclass(frozen=True)
class _Candidate:
    graph: Graph
    sqnr: float
    score: float
    steps: tuple[str, ...] = ()


def profiler_for(*, for_training: bool) -> Profiler:
    """The one that `refine` takes. Let it watch the calibration, which saves a float pass."""
    if for_training:
        return Profiler(lambda graph: axes_to_smooth(graph, fold=False))
    return Profiler(lambda graph: axes_to_smooth(graph) | axes_to_equalize(graph))


def refine(
    graph: Graph,
    sample: list[Feed],
    profiler: Profiler,
    effort: str,
    ranges: str | None,
    steps: int | None,
    *,
    for_training: bool,
) -> float:
    """Improve a calibrated graph in place, and return its SQNR.

    `for_training` leaves out what rescales one layer's weights for another's sake.
    """
    if effort == "fast":
        return Judge(graph, leading(sample, 2)).sqnr(graph)
    held_out, feeds = split(graph, sample)
    trials = _Trials(graph, held_out if _has_few_outputs(graph) else leading(held_out, _ENOUGH_TO_JUDGE))
    if not feeds:
        graph._notes.append("Not refined: that takes at least two samples, one of them to check the result.")
        return trials.best.sqnr
    layers = [layer for layer in all_layers(graph) if layer.weight_quantizer]
    is_narrow = any(map(_is_narrow, graph.modules()))

    some = leading(feeds, _ENOUGH_BELOW_8_BITS if is_narrow else _ENOUGH_AT_8_BITS)

    def balance(trial: Graph) -> bool:
        channels = {trial.variables[variable.name]: own for variable, own in profiler.profile(graph, feeds).items()}
        changed = not for_training and equalize_with(trial, channels)
        changed |= smooth_with(trial, channels, fold=not for_training)
        if changed and ranges not in (None, "minmax"):  # they leave min-max ranges, which the user chose against
            calibrate(trial, feeds, ranges=str(ranges))
        return changed

    trials.attempt("channel balancing", balance, credit=_CREDIT)
    trials.steady()
    # The larger error goes first, or it would drown the other step's effect.
    clipper, may_clip = Clipper(some), ranges is None and bool(activation_sites(graph))
    if clips_first := may_clip and any(_is_narrow(site.quantizer) for site in activation_sites(graph)):
        trials.attempt("MSE ranges", clipper.clip, credit=_CREDIT)
    # At 8 bits, a tensor whose channels are balanced has few outliers left that would be worth clipping.
    clips_last = may_clip and not clips_first and (effort == "best" or _changed_share(graph, trials.latest.graph) < 0.5)
    # Making up for earlier layers shrinks the signal. A transformer's norms restore it; a CNN may be better without.
    if not is_narrow or any(layer.kind == "conv" for layer in layers):
        trials.attempt(
            "error feedback",
            lambda trial: round_while_watching(trial, some, clipper.watchers(trial) if clips_last else {}),
        )
    if is_narrow:
        trials.attempt("error feedback in sequence", lambda trial: round_with_feedback(trial, some, sequential=True))
    if clips_last:
        trials.attempt("MSE ranges", clipper.clip)
    # Error feedback leaves no error in the mean of a wide layer, but a depthwise filter has too few weights for that.
    if is_narrow or any(layer.is_depthwise for layer in layers) or "error feedback" not in trials.best.steps:
        trials.attempt(
            "bias correction", lambda trial: correct_biases(trial, some if is_narrow else leading(feeds, 32))
        )
    if effort == "best":
        trials.attempt("learned rounding", lambda trial: learn_rounding(trial, feeds, steps=steps or DEFAULT_STEPS))
    graph._become(trials.best.graph)
    kept = ", ".join(trials.best.steps)
    graph._notes.append(f"Refined by {kept}." if kept else "No refinement lowered the error.")
    return trials.best.sqnr


def split(graph: Graph, sample: list[Feed]) -> tuple[list[Feed], list[Feed]]:
    """The feeds that judge, and those that steps are fitted to."""
    total = sum(map(samples_in, sample))
    if len(sample) < 4:
        sample = [piece for feed in sample for piece in pieces(graph, feed, max(1, total // 4))]
    held_out = leading(sample, min(_MOST_HELD_OUT, max(1, total // 4)))
    return held_out, sample[len(held_out) :] or (held_out if is_merging() else [])  # every rank must take part


class _Trials:
    """`best` is the best graph so far. Steps start from `latest`, which is worse only on credit."""

    def __init__(self, graph: Graph, held_out: list[Feed]) -> None:
        self._held_out, self._judge = held_out, Judge(graph, held_out)
        self.best = self.latest = _Candidate(graph, *self._judge.measure(graph))
        self._floor = self.best.sqnr
        _log.debug("calibrated: %.2f dB", self._floor)

    def attempt(self, name: str, step: Callable[[Graph], bool], credit: float = 0.0) -> None:
        if not step(graph := self.latest.graph._fork()):
            return
        trial = _Candidate(graph, *self._judge.measure(graph), (*self.latest.steps, name))
        _log.debug("%s: %.2f dB, score %.2f", name, trial.sqnr, trial.score)
        if trial.score > self.best.score and trial.sqnr > self._floor:
            self.best = trial
        if trial is self.best or trial.score > self.latest.score - credit:
            self.latest = trial

    def steady(self) -> None:
        """From here on, judge a model with few outputs by its last wide layer. No later step rescales that."""
        graph = self.latest.graph
        least = 4 * _steady_size(graph)
        wide = [layer.op for layer in all_layers(graph) if layer.takes_bias and _size(layer.op.output.shape) >= least]
        if wide and _has_few_outputs(graph):
            self._judge = Judge(graph, self._held_out, wide[-1].name)
            self.latest = dataclasses.replace(self.latest, score=self._judge.measure(graph)[1])
            self.best = dataclasses.replace(self.best, score=self.latest.score)


def _is_narrow(module: object) -> bool:
    return isinstance(module, GridQuantizer | DynamicQuantizer) and module.format.bits < 8


def _steady_size(graph: Graph) -> int:
    return _FEWEST_STEADY_VALUES * _size(graph._signature.inputs[0].shape[:1])


def _has_few_outputs(graph: Graph) -> bool:
    return sum(_size(output.shape) for output in graph.outputs.values()) < _steady_size(graph)


def _size(shape: tuple[int | None, ...]) -> int:
    return math.prod(size or 1 for size in shape)


def _changed_share(before: Graph, after: Graph) -> float:
    """Of the activation scales."""
    old, new = (
        torch.stack([site.quantizer.scale for site in activation_sites(graph)])  # type: ignore[misc,union-attr]
        for graph in (before, after)
    )
    return float((old != new).float().mean())
