"""The one rule for all passes: a result stays only if it lowers the error on samples that the pass did not see."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fxq._support.distributed import is_merging
from fxq.calibration.calibrator import activation_sites
from fxq.calibration.reservoir import Sample
from fxq.calibration.tails import Tails
from fxq.execution.feeds import Feed, samples_in
from fxq.execution.figures import OutputError, predicts_tokens
from fxq.execution.reference import Reference
from fxq.execution.sample import example_samples, leading, pieces
from fxq.ir.graph import Graph
from fxq.ir.layers import all_layers
from fxq.numerics.quantizers import DynamicQuantizer, GridQuantizer
from fxq.passes.protocol import Pass, Samples, run_pass
from fxq.planning.work import size

_MOST_HELD_OUT = 32
_ENOUGH_TO_JUDGE = 16  # samples, if each has many outputs
_FEWEST_STEADY_VALUES = 256  # for each sample; with fewer, as in a few logits, chance decides a comparison
_log = logging.getLogger("fxq")


@dataclass(frozen=True)
class Step:
    """A pass in an effort's list.

    Attributes:
        when: whether it is worth trying.
        samples: how many it works from, at 8 bits and below; None for all.
        credit: the dB that it may lose by itself, in the hope that later steps win more.
        prepares: whether it only prepares later steps, and so is measured only together with them.
        least_gain: the dB that it must win, if it has a price.
        rescales: whether it may change the float values inside the graph, so that only the outputs can judge it.
        serves: a later step, whose observers join this one's run of the float model.
        is_requested: whether the user named it. It then works on tensors of its own, and the summary tells its fate.
    """

    work: Pass
    when: Callable[["Trials"], object] = lambda trials: True
    samples: tuple[int, int] | None = (64, 128)
    credit: float = 0.0
    prepares: bool = False
    least_gain: float = 0.0
    rescales: bool = False
    serves: "Step | None" = None
    is_requested: bool = False


@dataclass(frozen=True)
class _Candidate:
    graph: Graph
    sqnr: float
    score: float
    errors: Callable[[], list[OutputError]]
    steps: tuple[str, ...] = ()


def refine(graph: Graph, sample: Sample, steps: Sequence[Step], *, headroom: bool) -> list[OutputError]:
    """Improve a calibrated graph in place. Returns its errors.

    `headroom` widens ranges for fresh data, which no sample at hand could judge.
    """
    if not steps:
        tails, reference = Tails(graph, sample), Reference(graph, sample.survey(_ENOUGH_TO_JUDGE))
        if headroom:
            tails.make_headroom(graph, reference)
        return tails.errors(graph, reference)
    sample, held_out = split(graph, sample)
    judges = sample.survey(held_out if _has_few_outputs(graph) else min(held_out, _ENOUGH_TO_JUDGE))
    trials = Trials(graph, judges, Samples(feeds := fitted(sample, held_out), extremes=sample.extremes))
    if not feeds:
        graph._notes.append("Not refined: that takes at least two samples, one of them to check the result.")
        return trials.best.errors()
    dropped = [step.work.name for step in steps if step.when(trials) and not trials.attempt(step) and step.is_requested]
    tails, best = Tails(trials.best.graph, sample), trials.best
    is_outdated = (headroom and tails.make_headroom(best.graph, trials.of_outputs)) or tails.clipped(best.graph)
    errors = tails.errors(best.graph, trials.of_outputs) if is_outdated else best.errors()
    graph._become(best.graph)
    kept = ", ".join(best.steps)
    graph._notes.append(f"Refined by {kept}." if kept else "No refinement lowered the error.")
    graph._notes += [f"Left out, since it did not lower the error: {name}." for name in dropped]
    return errors


def split(graph: Graph, sample: Sample) -> tuple[Sample, int]:
    """The sample in pieces that can be parted, and how many of its leading samples are held out to judge."""
    quarter = max(1, sum(map(samples_in, sample.feeds)) // 4)
    if len(sample.typical) < 4:
        cuts = [piece for feed in sample.typical for piece in pieces(graph, feed, quarter)]
        sample = dataclasses.replace(sample, typical=cuts)
    return sample, min(_MOST_HELD_OUT, quarter)


def fitted(sample: Sample, held_out: int) -> list[Feed]:
    """The feeds that passes work from."""
    rest = sample.typical[len(leading(sample.typical, held_out)) :]
    return rest or (sample.typical if is_merging() else [])  # every rank must take part


class Trials:
    """`best` is the best graph so far. Steps start from `latest`, which is worse only on credit."""

    def __init__(self, graph: Graph, held_out: list[Feed], feeds: Samples) -> None:
        self._start, self._held_out, self._feeds = graph, held_out, feeds
        self._reference = self.of_outputs = Reference(graph, held_out)
        self.is_narrow = any(map(_is_narrow, graph.modules()))
        # Narrow weights shift all logits of a position by far more than they differ, and the softmax ignores that.
        self._judges_by_kl = self.is_narrow and predicts_tokens(graph)
        self.best = self.latest = self._measured(graph, ())
        self._floor = self.best.sqnr
        self.layers = [layer for layer in all_layers(graph) if layer.weight_quantizer]
        self.has_narrow_activations = any(_is_narrow(site.quantizer) for site in activation_sites(graph))
        _log.debug("calibrated: %.2f dB", self._floor)

    def rescaled_share(self) -> float:
        """Of the activations' scales, those that passes have changed."""
        old, new = (
            {site.name: site._operator.scale for site in activation_sites(own)}
            for own in (self._start, self.latest.graph)
        )
        changed = [old[name] != new[name] for name in old if name in new]
        return float(torch.stack(changed).float().mean()) if changed else 1.0

    def attempt(self, step: Step) -> bool:
        """Returns whether the step gave the best graph so far."""
        if step.rescales:
            self._judge_by_outputs()
        elif self._reference is self.of_outputs and _has_few_outputs(self._start):
            self._judge_by_features()
        graph = self.latest.graph.copy() if step.is_requested else self.latest.graph._fork()
        feeds = leading(self._feeds, step.samples[self.is_narrow]) if step.samples else self._feeds
        later = step.serves.work.observers(graph) if step.serves and step.serves.when(self) else None
        if not run_pass(step.work, graph, Samples(feeds, later, self._feeds._extremes)):
            return False
        steps = (*self.latest.steps, step.work.name)
        if step.prepares:
            self.latest = dataclasses.replace(self.latest, graph=graph, steps=steps)
            return False
        trial = self._measured(graph, steps)
        _log.debug("%s: %.2f dB, score %.2f", step.work.name, trial.sqnr, trial.score)
        if trial.score > self.best.score + step.least_gain and trial.sqnr > self._floor:
            self.best = trial
        if trial is self.best or trial.score > self.latest.score + step.least_gain - step.credit:
            self.latest = trial
        return trial is self.best

    def _measured(self, graph: Graph, steps: tuple[str, ...]) -> _Candidate:
        found = self._reference.measure(graph)
        if self._judges_by_kl:
            errors = found.errors()
            figure = min(own.sqnr if own.kl_db is None else own.kl_db for own in errors)
            return _Candidate(graph, figure, figure, lambda: errors, steps)
        return _Candidate(graph, found.sqnr, found.score, found.errors, steps)

    def _judge_by_outputs(self) -> None:
        if self._reference is not self.of_outputs:
            self._reference = self.of_outputs
            self.best = self.latest = dataclasses.replace(self.best, score=self.best.sqnr)

    def _judge_by_features(self) -> None:
        """By the output of the last wide layer, which is steadier than a few logits."""
        graph = self.latest.graph
        least = 4 * _steady_size(graph)
        wide = [layer.op for layer in all_layers(graph) if layer.takes_bias and size(layer.op.output) >= least]
        if wide:
            self._reference = Reference(graph, self._held_out, wide[-1].name)
            self.latest = dataclasses.replace(self.latest, score=self._reference.measure(graph).score)
            self.best = dataclasses.replace(self.best, score=self.latest.score)


def _is_narrow(module: object) -> bool:
    return isinstance(module, GridQuantizer | DynamicQuantizer) and module.format.bits < 8


def _steady_size(graph: Graph) -> int:
    return _FEWEST_STEADY_VALUES * example_samples(graph)


def _has_few_outputs(graph: Graph) -> bool:
    return sum(map(size, graph.outputs.values())) < _steady_size(graph)
