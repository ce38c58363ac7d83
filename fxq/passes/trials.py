"""The one rule for all passes: a result stays only if it lowers the error on samples that the pass did not see."""

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from fxq._support.deferred import Deferred, loaded, spilled
from fxq._support.distributed import is_merging
from fxq._support.memory import collect_garbage
from fxq.calibration.reservoir import Sample
from fxq.calibration.tails import Tails
from fxq.execution.batches import Batch, samples_in
from fxq.execution.figures import OutputError, predicts_tokens
from fxq.execution.reference import Reference
from fxq.execution.sample import leading, pieces
from fxq.ir.graph import Graph
from fxq.ir.layers import all_layers
from fxq.passes.protocol import Pass, Progress, Samples, is_narrow, run_pass
from fxq.planning.work import example_samples, size

_MOST_HELD_OUT = 32
_ENOUGH_TO_JUDGE = 16  # samples, if each has many outputs
_FEWEST_STEADY_VALUES = 256  # for each sample; with fewer, as in a few logits, chance decides a comparison
_log = logging.getLogger("fxq")


@dataclass(frozen=True)
class _Candidate(Progress):
    score: float
    errors: list[OutputError]
    features: list[Tensor]


def refine(
    graph: Graph, sample: Sample, passes: Sequence[Pass], requested: Sequence[Pass], *, headroom: bool
) -> list[OutputError]:
    """Improve a calibrated graph in place, by an effort's `passes` and then the user's. Returns its errors.

    `headroom` widens ranges for fresh data, which no sample at hand could judge.
    """
    sample, held_out = split(graph, sample) if passes or requested else (sample, _ENOUGH_TO_JUDGE)
    judges = judging(sample, held_out if _has_few_outputs(graph) else min(held_out, _ENOUGH_TO_JUDGE))
    trials = _Trials(graph, judges, _last_wide_layer(graph) if passes else None)
    if passes or requested:
        notes = trials.run(passes, requested, Samples(fitted(sample, held_out), sample.extremes))
        graph._become(trials.best.graph)
        graph._notes += notes
        _move_block_scales(graph, loaded)
        collect_garbage(beside=graph)
    return Tails(graph, sample).settle(graph, trials.reference, trials.best.errors, headroom=headroom)


def split(graph: Graph, sample: Sample) -> tuple[Sample, int]:
    """The sample in pieces that can be parted, and how many of its leading samples are held out to judge."""
    quarter = max(1, sum(map(samples_in, sample.batches)) // 4)
    if len(sample.typical) < 4:
        cuts = [piece for batch in sample.typical for piece in pieces(graph, batch, quarter)]
        sample = dataclasses.replace(sample, typical=cuts)
    return sample, min(_MOST_HELD_OUT, quarter)


def judging(sample: Sample, count: int) -> list[Batch]:
    """A few samples less rather than a whole batch more, where the extremes have left gaps."""
    return sample.survey(count - count // 8)


def fitted(sample: Sample, held_out: int) -> list[Batch]:
    """The batches that passes work from."""
    rest = sample.typical[len(leading(sample.typical, held_out)) :]
    return rest or (sample.typical if is_merging() else [])  # every rank must take part


class _Trials:
    """`best` is the best graph so far. Passes start from `latest`, which is worse only on credit.

    Where they can be, they are judged by the output of `probe`, which is steadier than a few logits.
    """

    def __init__(self, graph: Graph, held_out: list[Batch], probe: str | None) -> None:
        self._start, self._probe, self._judges_by_features = graph, probe, False
        self.reference = Reference(graph, held_out, probe)
        # Narrow weights shift all logits of a position by far more than they differ, and the softmax ignores that.
        self._judges_by_kl = is_narrow(graph.modules()) and predicts_tokens(graph)
        self.best = self.latest = self._measured(graph, ())
        self._floor = self.best.sqnr
        _log.debug("calibrated: %.2f dB", self._floor)

    def run(self, passes: Sequence[Pass], requested: Sequence[Pass], samples: Samples) -> list[str]:
        """Returns the notes for the summary."""
        if not samples:
            return ["Not refined: that takes at least two samples, one of them to check the result."]
        for work in (work for work in passes if work.applies(self.latest)):
            if work._changes_floats:
                self._judge_by_outputs()
            elif self._probe and not self._judges_by_features:
                self._judge_by_features()
            batches = leading(samples, work._samples[self.latest.is_narrow]) if work._samples else samples
            _move_block_scales(self.latest.graph, spilled)
            graph, later = self.latest.graph._fork(), work._shares_run_with
            observers = later.observers(graph) if later and later.applies(self.latest) else {}
            self._attempt(work, graph, Samples(batches, samples._extremes, observers), work._credit)
        dropped = []
        for work in requested:  # a user's pass may change any float value, and write to tensors in place
            self._judge_by_outputs()
            if not self._attempt(work, self.latest.graph.copy(), Samples(samples, samples._extremes), credit=0.0):
                dropped.append(f"Left out, since it did not lower the error: {work.name}.")
        kept = ", ".join(self.best.kept)
        return [f"Refined by {kept}." if kept else "No refinement lowered the error.", *dropped]

    def _attempt(self, work: Pass, graph: Graph, samples: Samples, credit: float) -> bool:
        """Returns whether the pass gave the best graph so far."""
        collect_garbage(beside=graph)
        has_changed = run_pass(work, graph, samples)
        collect_garbage(beside=graph)
        if not has_changed:
            return False
        kept = (*self.latest.kept, work.name)
        if credit == math.inf:
            self.latest = dataclasses.replace(self.latest, graph=graph, kept=kept, features=[])
            return False
        trial = self._measured(graph, kept)
        _log.debug("%s: %.2f dB, score %.2f", work.name, trial.sqnr, trial.score)
        if trial.score > self.best.score + work._least_gain and trial.sqnr > self._floor:
            self.best = trial
        if trial is self.best or trial.score > self.latest.score + work._least_gain - credit:
            self.latest = trial
        return trial is self.best

    def _measured(self, graph: Graph, kept: tuple[str, ...]) -> _Candidate:
        sqnr, errors, features = self.reference.measure(graph)
        if self._judges_by_kl:
            sqnr = min(error.sqnr if error.kl_db is None else error.kl_db for error in errors)
        score = self.reference.sqnr_of_features(features) if self._judges_by_features else sqnr
        return _Candidate(self._start, graph, sqnr, kept, score, errors, features)

    def _judge_by_outputs(self) -> None:
        if self._judges_by_features:
            self._judges_by_features = False
            self.best = self.latest = dataclasses.replace(self.best, score=self.best.sqnr)

    def _judge_by_features(self) -> None:
        if self.latest.kept and not self.reference.has_features_of(self.latest.graph):  # a pass has rescaled them
            self.reference = Reference(self.latest.graph, self.reference.batches, self._probe)
        features = self.latest.features or self.reference.measure(self.latest.graph).features
        self._judges_by_features, score = True, self.reference.sqnr_of_features(features)
        self.best, self.latest = (dataclasses.replace(one, score=score) for one in (self.best, self.latest))


def _move_block_scales(graph: Graph, move: Callable[[Tensor], Tensor]) -> None:
    """Of deferred weights. Each candidate has its own, and together they would take more memory than all else."""
    for layer in (layer for layer in all_layers(graph) if isinstance(layer.weight.value, Deferred)):
        if (quantizer := layer.weight_quantizer) and quantizer.format.block:
            quantizer.scale, quantizer.zero_point = move(quantizer.scale), move(quantizer.zero_point)


def _last_wide_layer(graph: Graph) -> str | None:
    """Of a graph with few outputs."""
    layers = (layer for layer in reversed(all_layers(graph)) if layer.takes_bias and _has_few_outputs(graph))
    return next((layer.op.name for layer in layers if size(layer.op.output) >= 4 * _steady_size(graph)), None)


def _steady_size(graph: Graph) -> int:
    return _FEWEST_STEADY_VALUES * example_samples(graph)


def _has_few_outputs(graph: Graph) -> bool:
    return sum(map(size, graph.outputs.values())) < _steady_size(graph)
