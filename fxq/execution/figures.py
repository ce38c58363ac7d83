"""The figures that the user is given for each output. They look wherever one SQNR over all values would flatter.

That happens in four ways. A common offset passes for signal. Large channels, such as boxes, drown small ones, such as
scores. Loud samples drown quiet ones. And logits matter only through their softmax.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fxq._support.distributed import gathered, is_merging
from fxq._support.memory import slices_at_once
from fxq.execution.excerpts import Excerpt, View, classes
from fxq.execution.meter import counted_outputs, decibels, sampling_step
from fxq.execution.selections import matched
from fxq.ir.graph import Graph
from fxq.ir.views import Variable

LOWEST_GOOD_DB = 15.0
_LOWEST_GOOD_AGREEMENT, _FEWEST_TELLING_FLIPS = 0.8, 3

_MOST_AT_ONCE = 1 << 20  # in double precision
_FEW = 100  # classes, as of a tagger
_FEWEST_FOR_A_MEAN = 8
_GAP_BETWEEN_GROUPS = 10.0  # in the size of channels
_GAP_IN_SPREAD = 3.0
_FEWEST_FOR_A_GROUP = 4  # rows; in fewer, a channel is small by chance
_SMALLEST_GROUP = 1 / 16  # of the channels; fewer are taken for dead ones, unless they look like scores
_WIDEST_LOGITS = 30.0  # standard deviation; a last layer that spreads more predicts quantities
_QUIET = 0.2  # of the median sample's loudness
_FEWEST_FOR_A_SIGNAL = 16  # values of a sample; fewer may all be near zero by chance
_FEWEST_OF_A_KIND, _GAP_OF_A_KIND_DB = 2, 10.0  # samples that fail, and how far below the output's figure


@dataclass(frozen=True)
class OutputError:
    """How far one output lies from float, or one group of its channels.

    Attributes:
        name: the output's, and the channels if these are not all.
        sqnr: in dB, without a common offset. It is 0 where the output has another size than in float.
        kl: for logits, the mean KL divergence of their softmax from float's, in nats.
        kl_db: how much smaller that is than the divergence of float's softmax from a uniform one, in dB.
        agreement: for logits and for integer outputs, the share of choices that are float's.
        choices: how many were compared.
    """

    name: str
    sqnr: float
    kl: float | None = None
    kl_db: float | None = None
    agreement: float | None = None
    choices: int = 0

    @property
    def worst_db(self) -> float:
        return self.sqnr if self.kl_db is None else min(self.sqnr, self.kl_db)

    @property
    def is_far(self) -> bool:
        flips = 0 if self.agreement is None else round((1 - self.agreement) * self.choices)
        allowed = (1 - _LOWEST_GOOD_AGREEMENT) * self.choices
        # Among a few choices, chance gives a standard deviation more.
        disagrees = flips >= _FEWEST_TELLING_FLIPS and flips > allowed + math.sqrt(allowed * _LOWEST_GOOD_AGREEMENT)
        return disagrees or self.worst_db < LOWEST_GOOD_DB

    def __str__(self) -> str:
        text = f"{self.name}: {self.sqnr:.1f} dB"
        text += "" if self.kl is None else f", KL {self.kl:.2g} ({self.kl_db:.1f} dB)"
        return text + ("" if self.agreement is None else f", same choice in {self.agreement:.0%} of {self.choices}")


def worst_of(errors: Sequence[OutputError]) -> OutputError:
    return min(errors, key=lambda error: (not error.is_far, error.worst_db))


def predicts_tokens(graph: Graph) -> bool:
    """Whether all that counts are logits over a vocabulary, for each position of a sequence."""
    return all(
        classes(name, variable) == (-1, "surely") and len(variable.shape) == 3 and (variable.shape[-1] or 0) > _FEW
        for name, variable, _ in counted_outputs(graph, list(graph.outputs))
    )


def output_errors(graph: Graph, wanted: Sequence[Excerpt], actual: Sequence[Excerpt]) -> list[OutputError]:
    """From the excerpts of each batch, on all ranks."""
    if is_merging():
        wanted, actual = ([part for rank in gathered(side) for part in rank] for side in (wanted, actual))
    pairs, errors = list(zip(wanted, actual, strict=True)), []
    matches = [matched(*([views[-1].rows for views in side.views] for side in pair)) for pair in pairs]
    for index, (name, variable, _) in enumerate(counted_outputs(graph, list(graph.outputs))):
        one = [_with_rows(side.views[index], rows.wanted[index]) for side, rows in zip(wanted, matches, strict=True)]
        other = [_with_rows(side.views[index], rows.actual[index]) for side, rows in zip(actual, matches, strict=True)]
        errors += (found := list(_errors(name, variable, one, other)))
        errors += _failing_samples(name, found[0].sqnr, index, pairs)
    if rows := sum(match.rows for match in matches):
        lost = sum(match.lost for match in matches) / rows
        errors.append(OutputError("the choice of rows", decibels(lost**2), agreement=1 - lost, choices=rows // 2))
    return errors


def logit_error(name: str, reference: Tensor, actual: Tensor) -> OutputError:
    """Of two matrices, with a row of logits for each choice."""
    return _logit_error(name, 0.0, "surely", _Rows(reference, actual, reference.new_ones(len(reference))))


def signal_norms(values: Tensor) -> Tensor:
    """The norm of the signal that the figures set each element's error against. It broadcasts, and is on the CPU."""
    values = values.detach().to("cpu", torch.float32).nan_to_num(0, 0, 0)
    norms = torch.tensor(_norm(values))
    for axis in {1, values.dim() - 1} if values.dim() > 1 and values.numel() else ():
        rows = values.movedim(axis, -1).flatten(0, -2)
        for group in _groups(rows[:: sampling_step(len(rows), max(_FEWEST_FOR_A_GROUP, slices_at_once(rows)))]):
            is_member = torch.zeros(rows.shape[1], dtype=torch.bool).index_fill_(0, group, True)
            norms = norms.where(~is_member.view(-1, *[1] * (values.dim() - 1 - axis)), _norm(rows[:, group]))
    return norms


class _Rows(NamedTuple):
    """Two matrices, and the weight of each row."""

    wanted: Tensor
    actual: Tensor
    weights: Tensor

    @staticmethod
    def of(wanted: Sequence[View], actual: Sequence[View]) -> "_Rows":
        weights = torch.cat([torch.full((len(view.rows),), view.weight) for view in wanted])
        return _Rows(torch.cat([view.rows for view in wanted]), torch.cat([view.rows for view in actual]), weights)

    def chunks(self) -> Iterator[tuple[Tensor, ...]]:
        """In double precision."""
        size = max(1, _MOST_AT_ONCE // self.wanted.shape[1])
        return zip(*((chunk.double() for chunk in tensor.split(size)) for tensor in self), strict=True)

    def mean(self, values: Tensor) -> float:
        """Of a value for each row."""
        return float(values.double() @ self.weights.double() / self.weights.double().sum()) if len(values) else 0.0


def _with_rows(views: dict[int, View], rows: Tensor) -> dict[int, View]:
    return views | {-1: View(rows, views[-1].weight)}


def _errors(
    name: str, variable: Variable, wanted: list[dict[int, View]], actual: list[dict[int, View]]
) -> Iterator[OutputError]:
    shapes = [[{axis: view.rows.shape for axis, view in views.items()} for views in side] for side in (wanted, actual)]
    if shapes[0] != shapes[1]:
        yield OutputError(f"{name}, whose size differs from float's", 0.0)
        return
    columns = ([View(views[-1].rows.reshape(-1, 1), views[-1].weight) for views in side] for side in (wanted, actual))
    flat = _Rows.of(*columns)
    if not flat.wanted.is_floating_point():
        flipped = flat.mean((flat.wanted != flat.actual).flatten())
        yield OutputError(name, decibels(flipped), agreement=1 - flipped, choices=len(flat.wanted))
        return
    sqnr, (axis, kind) = _sqnr(flat), classes(name, variable)
    del flat
    steady = {
        axis: _Rows.of(*([views[axis] for views in side] for side in (wanted, actual)))
        for axis in (-1, 1)
        if all(axis in shape and shape[axis][1] == shapes[0][0][axis][1] for shape in shapes[0])
    }
    if axis in steady and _are_logits(steady[axis].wanted, kind):
        yield _logit_error(name, sqnr, kind, steady[axis])
        if kind != "possibly":
            return
    else:
        yield OutputError(name, sqnr)
    for axis, rows in steady.items():
        for group in _groups(rows.wanted):
            figure = _sqnr(_Rows(rows.wanted[:, group], rows.actual[:, group], rows.weights))
            yield OutputError(f"{name}, {_described(group)} of axis {axis}", figure)


def _sqnr(rows: _Rows) -> float:
    """Apart from where the reference is infinite."""
    is_finite = rows.wanted.isfinite()
    if not is_finite.all():
        weights = rows.weights[:, None].expand_as(is_finite)[is_finite]
        rows = _Rows(rows.wanted[is_finite, None], rows.actual[is_finite, None], weights)
    means = (wanted.mean(1) for wanted, _, _ in rows.chunks())
    mean = rows.mean(torch.cat(list(means))) if _has_offset(rows.wanted) else 0.0
    noise = sum(float((wanted - actual).square().sum(1) @ weights) for wanted, actual, weights in rows.chunks())
    power = sum(float((wanted - mean).square().sum(1) @ weights) for wanted, _, weights in rows.chunks())
    return decibels(noise / power) if power else -math.inf if noise else math.inf


def _has_offset(values: Tensor) -> bool:
    return values.numel() >= _FEWEST_FOR_A_MEAN and bool(values.amin() < values.amax())


def _norm(values: Tensor) -> float:
    return float(values.std(correction=0) * math.sqrt(values.numel()) if _has_offset(values) else values.norm())


def _failing_samples(
    name: str, sqnr: float, index: int, pairs: Sequence[tuple[Excerpt, Excerpt]]
) -> Iterator[OutputError]:
    """A sample's error is set against its own signal if its input is quiet, and else at least against the usual one."""
    found = [
        torch.stack([wanted.var(1, correction=0), (wanted - actual).square().mean(1), one.loudness])
        for one, other in pairs
        if (wanted := one.samples[index]) is not None and (actual := other.samples[index]) is not None
        and wanted.shape == actual.shape and wanted.shape[1] >= _FEWEST_FOR_A_SIGNAL and wanted.isfinite().all()
    ]  # fmt: skip
    if not found:
        return
    signal, noise, loudness = torch.cat(found, 1)
    is_quiet = (loudness > 0) & (loudness < _QUIET * loudness.median()) & (signal > 0)
    shares = noise / signal.where(is_quiet, signal.maximum(signal.median()))
    fails = (shares > 10 ** (-min(LOWEST_GOOD_DB, sqnr - _GAP_OF_A_KIND_DB) / 10)) & shares.isfinite()
    if (count := int(fails.sum())) >= _FEWEST_OF_A_KIND:
        kind = "quiet" if is_quiet[fails].all() else "worst"
        yield OutputError(
            f"{name}, the {count} {kind} samples of {len(fails)}", decibels(float(shares[fails].median()))
        )


def _are_logits(rows: Tensor, kind: str) -> bool:
    if rows.shape[1] < 2 or not len(rows) or not rows.amax(1).isfinite().all():
        return False
    return kind != "possibly" or 0 < float(rows.float().std(1).mean()) < _WIDEST_LOGITS


def _logit_error(name: str, sqnr: float, kind: str, rows: _Rows) -> OutputError:
    logits = rows.wanted.float(), rows.actual.float()
    same = rows.mean(logits[0].argmax(1) == logits[1].argmax(1))
    if kind == "probabilities":
        wanted, actual = (side.clamp(min=torch.finfo(torch.float32).tiny).log() for side in logits)
        rows = _Rows(wanted, actual, rows.weights)
    else:  # softmax ignores each row's mean
        is_finite = rows.wanted.isfinite()
        wanted, actual = (side - side.where(is_finite, torch.nan).nanmean(1, True) for side in logits)
        centred = _sqnr(_Rows(wanted, actual, rows.weights))
        sqnr = centred if kind == "surely" else min(sqnr, centred)
    divergences = torch.cat([_divergences(wanted, actual) for wanted, actual, _ in rows.chunks()], 1)
    kl, from_uniform = (max(rows.mean(side), 0.0) for side in divergences)
    kl_db = decibels(kl / from_uniform) if from_uniform > 0 else sqnr
    return OutputError(name, sqnr, kl, kl_db, min(same, 1.0), len(rows.weights))


def _divergences(reference: Tensor, actual: Tensor) -> Tensor:
    """For each row: that of `actual` from `reference`, and that of `reference` from a uniform choice."""
    log_p, log_q = reference.log_softmax(1), actual.log_softmax(1)
    p, is_allowed = log_p.exp(), log_p.isfinite()  # a model may bar some classes
    from_uniform = -log_p.where(is_allowed, torch.nan).nanmean(1) - is_allowed.sum(1).double().log()
    return torch.stack([(p * (log_p - log_q)).where(p > 0, 0).sum(1), from_uniform])


def _groups(rows: Tensor) -> list[Tensor]:
    """The channels, cut where their sizes leave a gap. None if there is no gap."""
    rows = rows.nan_to_num(0, 0, 0)
    alive = ((rows != 0).sum(0) * 2 > len(rows)).nonzero().squeeze(1)
    if len(alive) < 2 or len(rows) < _FEWEST_FOR_A_GROUP:
        return []
    sizes, order = rows.double().square().mean(0).sqrt()[alive].sort(descending=True)
    channels, lows, highs = alive[order], rows.amin(0), rows.amax(0)

    def are_scores(group: Tensor) -> bool:
        return bool(lows[group].amin() >= 0 and highs[group].amax() <= 1)

    def are_telling_scores(group: Tensor) -> bool:
        return are_scores(group) and bool(highs[group].amax() > 1 / _GAP_BETWEEN_GROUPS)

    cuts, spreads = [0], rows.std(0, correction=0)[channels]
    for cut in (sizes[:-1] > _GAP_BETWEEN_GROUPS * sizes[1:]).nonzero().squeeze(1).add(1).tolist():
        # A channel that varies as much as the others may have a small mean by chance, but not a tiny one.
        varies_less = spreads[cut:].amax() * _GAP_IN_SPREAD < spreads[:cut].amax()
        is_apart = varies_less or sizes[cut - 1] > _GAP_BETWEEN_GROUPS**2 * sizes[cut]
        # The scores of rare classes are small, but on the same scale.
        if (is_apart or are_telling_scores(channels[cut:])) and not are_scores(channels[cuts[-1] :]):
            cuts.append(cut)
    groups = [
        group.sort().values
        for group in (channels.tensor_split(cuts[1:]) if len(cuts) > 1 else ())
        if len(group) >= _SMALLEST_GROUP * rows.shape[1] or are_telling_scores(group)
    ]
    return groups if any(channels[0] not in group for group in groups) else []  # the largest set the whole figure


def _described(channels: Tensor) -> str:
    first, last = int(channels[0]), int(channels[-1])
    if first == last:
        return f"channel {first}"
    return (
        f"channels {first} to {last}"
        if len(channels) == last - first + 1
        else f"{len(channels)} channels from {first} on"
    )
