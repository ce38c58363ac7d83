"""The figures that the user is given for each output. They look wherever one SQNR over all values would flatter.

That happens in three ways. A common offset passes for signal. Large channels, such as boxes, drown small ones, such as
scores. And logits matter only through their softmax.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxq._support.distributed import gathered, is_merging
from fxq.execution.feeds import Feed
from fxq.execution.meter import counted_outputs, decibels, sampling_step
from fxq.ir.graph import Graph
from fxq.ir.layers import layer_of
from fxq.ir.views import Operation, Variable

LOWEST_GOOD_DB = 15.0
_LOWEST_GOOD_AGREEMENT, _FEWEST_TELLING_FLIPS = 0.8, 3

_MOST_KEPT = 1 << 22  # values of one output for one batch
_MOST_AT_ONCE = 1 << 20  # in double precision
_FEW = 100  # classes, as of a tagger
_FEWEST_FOR_A_MEAN = 8
_GAP_BETWEEN_GROUPS = 10.0  # in the size of channels
_SMALLEST_GROUP = 1 / 16  # of the channels; fewer are taken for dead ones, unless they look like scores
_WIDEST_LOGITS = 30.0  # standard deviation; a last layer that spreads more predicts quantities
_KEEP_ROWS = ("quantize", "to", "reshape", "flatten", "squeeze", "unsqueeze", "select", "slice")

# For each output, by the axis that holds channels: a matrix with a row for each of some positions.
Excerpt = list[dict[int, Tensor]]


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
        agreement = 1.0 if self.agreement is None else self.agreement
        disagrees = (
            agreement < _LOWEST_GOOD_AGREEMENT and round((1 - agreement) * self.choices) >= _FEWEST_TELLING_FLIPS
        )
        return disagrees or self.worst_db < LOWEST_GOOD_DB

    def __str__(self) -> str:
        text = f"{self.name}: {self.sqnr:.1f} dB"
        text += "" if self.kl is None else f", KL {self.kl:.2g} ({self.kl_db:.1f} dB)"
        return text + ("" if self.agreement is None else f", same choice in {self.agreement:.0%} of {self.choices}")


def worst_of(errors: Sequence[OutputError]) -> OutputError:
    return min(errors, key=lambda error: (not error.is_far, error.worst_db))


def excerpt(graph: Graph, outputs: Sequence[Any], feed: Feed) -> Excerpt:
    return [
        _views(own, feed.at(variable), _classes(name, variable)[0])
        for name, variable, own in counted_outputs(graph, outputs)
    ]


def output_errors(graph: Graph, wanted: Sequence[Excerpt], actual: Sequence[Excerpt]) -> list[OutputError]:
    """From the excerpts of each feed, on all ranks."""
    if is_merging():
        wanted, actual = ([own for rank in gathered(side) for own in rank] for side in (wanted, actual))
    counted = counted_outputs(graph, list(graph.outputs))
    return [
        error
        for index, (name, variable, _) in enumerate(counted)
        for error in _errors(name, variable, [own[index] for own in wanted], [own[index] for own in actual])
    ]


def _views(values: Tensor, feed: Feed, class_axis: int | None) -> dict[int, Tensor]:
    values = torch.view_as_real(values).flatten(-2) if values.is_complex() and values.dim() else values.real
    if values.dim() < 2 or not values.numel():
        return {-1: values.reshape(-1, 1)[:_MOST_KEPT].to("cpu", copy=True)}
    feed = feed.to(values.device)
    is_sequence = feed.real_rows(values) is not None
    if feed.real is not None and values.shape == feed.real.shape:  # a value for each position
        return {-1: values[feed.real].reshape(-1, 1).cpu()}
    views = {}
    for axis in (-1,) if values.dim() < 3 or is_sequence or class_axis == -1 else (-1, 1):
        rows = feed.rows(values, axis)
        views[axis] = rows[:: sampling_step(max(1, len(rows)), max(1, _MOST_KEPT // rows.shape[1]))].to(
            "cpu", copy=True
        )
    return views


def _errors(
    name: str, variable: Variable, wanted: list[dict[int, Tensor]], actual: list[dict[int, Tensor]]
) -> Iterator[OutputError]:
    shapes = [[{axis: rows.shape for axis, rows in own.items()} for own in side] for side in (wanted, actual)]
    if shapes[0] != shapes[1]:
        yield OutputError(f"{name}, whose size differs from float's", 0.0)
        return
    flat = [torch.cat([own[-1].flatten() for own in side]) for side in (wanted, actual)]
    if not flat[0].is_floating_point():
        flipped = float((flat[0] != flat[1]).sum()) / max(1, len(flat[0]))
        yield OutputError(name, decibels(flipped), agreement=1 - flipped, choices=len(flat[0]))
        return
    steady = [
        axis
        for axis in (-1, 1)
        if all(axis in own and own[axis].shape[1] == wanted[0][axis].shape[1] for own in wanted)
    ]
    sqnr, (axis, kind) = _sqnr(*flat), _classes(name, variable)
    del flat
    views = {axis: [torch.cat([own[axis] for own in side]).float() for side in (wanted, actual)] for axis in steady}
    if axis in views and _are_logits(views[axis][0], kind):
        yield _logit_error(name, sqnr, kind, *views[axis])
        if kind != "possibly":
            return
    else:
        yield OutputError(name, sqnr)
    for axis, (reference, own) in views.items():
        for group in _groups(reference):
            yield OutputError(f"{name}, {_described(group)} of axis {axis}", _sqnr(reference[:, group], own[:, group]))


def _sqnr(reference: Tensor, actual: Tensor) -> float:
    is_finite = reference.isfinite()
    if not is_finite.all():
        reference, actual = reference[is_finite], actual[is_finite]
    pairs = list(zip(reference.flatten().split(_MOST_AT_ONCE), actual.flatten().split(_MOST_AT_ONCE), strict=True))
    has_offset = reference.numel() >= _FEWEST_FOR_A_MEAN and reference.amin() < reference.amax()
    mean = sum(float(wanted.double().sum()) for wanted, _ in pairs) / reference.numel() if has_offset else 0.0
    noise = sum(float((wanted.double() - own).square().sum()) for wanted, own in pairs)
    power = sum(float((wanted.double() - mean).square().sum()) for wanted, _ in pairs)
    return decibels(noise / power) if power else -math.inf if noise else math.inf


def predicts_tokens(graph: Graph) -> bool:
    """Whether all that counts are logits over a vocabulary, for each position of a sequence."""
    return all(
        _classes(name, variable) == (-1, "surely") and len(variable.shape) == 3 and (variable.shape[-1] or 0) > _FEW
        for name, variable, _ in counted_outputs(graph, list(graph.outputs))
    )


def _classes(name: str, variable: Variable) -> tuple[int | None, str]:
    """The axis along which an output may hold logits, and whether they are "surely", "possibly" or "probabilities"."""
    op: Operation | None = variable.producer
    rank = len(variable.shape)
    while op and op.type in _KEEP_ROWS and op.inputs[0].shape[-1:] == variable.shape[-1:]:
        op = op.inputs[0].producer
    if op and op.type in ("softmax", "log_softmax"):
        is_last = op["dim"] in (-1, len(op.output.shape) - 1)
        axis = -1 if is_last else 1 if op["dim"] % rank == 1 and op.output.shape == variable.shape else None
        return axis, "probabilities" if op.type == "softmax" else "surely"
    if "logit" in name.lower() and not name.startswith(("start_", "end_")):
        return 1 if rank > 3 else -1, "surely"
    return -1 if (layer := layer_of(op)) and layer.kind == "linear" else None, "possibly"


def _are_logits(rows: Tensor, kind: str) -> bool:
    if rows.shape[1] < 2 or not len(rows) or not rows.amax(1).isfinite().all():
        return False
    return kind != "possibly" or 0 < float(rows.std(1).mean()) < _WIDEST_LOGITS


def logit_error(name: str, reference: Tensor, actual: Tensor) -> OutputError:
    """Of two matrices, with a row of logits for each choice."""
    return _logit_error(name, 0.0, "surely", reference, actual)


def _logit_error(name: str, sqnr: float, kind: str, reference: Tensor, actual: Tensor) -> OutputError:
    same = float((reference.argmax(1) == actual.argmax(1)).float().mean())
    if kind == "probabilities":
        reference, actual = (rows.clamp(min=torch.finfo(torch.float32).tiny).log() for rows in (reference, actual))
    else:  # softmax ignores each row's mean
        is_finite = reference.isfinite()
        centred = _sqnr(*(rows - rows.where(is_finite, torch.nan).nanmean(1, True) for rows in (reference, actual)))
        sqnr = centred if kind == "surely" else min(sqnr, centred)
    rows = max(1, _MOST_AT_ONCE // reference.shape[1])
    sums = sum(_divergences(*pair) for pair in zip(reference.split(rows), actual.split(rows), strict=True))
    kl, from_uniform = (torch.as_tensor(sums) / len(reference)).clamp(min=0).tolist()
    return OutputError(name, sqnr, kl, decibels(kl / from_uniform) if from_uniform > 0 else sqnr, same, len(reference))


def _divergences(reference: Tensor, actual: Tensor) -> Tensor:
    """Summed over the rows: that of `actual` from `reference`, and that of `reference` from a uniform choice."""
    log_p, log_q = (rows.double().log_softmax(1) for rows in (reference, actual))
    p, is_allowed = log_p.exp(), log_p.isfinite()  # a model may bar some classes
    from_uniform = -log_p.where(is_allowed, torch.nan).nanmean(1) - is_allowed.sum(1).double().log()
    return torch.stack([(p * (log_p - log_q)).where(p > 0, 0).sum(), from_uniform.sum()])


def _groups(rows: Tensor) -> list[Tensor]:
    """The channels, cut where their sizes leave a gap. None if there is no gap."""
    rows = rows.nan_to_num(0, 0, 0)
    alive = ((rows != 0).sum(0) * 2 > len(rows)).nonzero().squeeze(1)
    if len(alive) < 2:
        return []
    sizes, order = rows.double().square().mean(0).sqrt()[alive].sort(descending=True)
    channels, lows, highs = alive[order], rows.amin(0), rows.amax(0)

    def are_scores(group: Tensor) -> bool:
        return bool(lows[group].amin() >= 0 and highs[group].amax() <= 1)

    cuts = [0]
    for cut in (sizes[:-1] > _GAP_BETWEEN_GROUPS * sizes[1:]).nonzero().squeeze(1).add(1).tolist():
        if not are_scores(channels[cuts[-1] :]):  # those of rare classes are small, but on the same scale
            cuts.append(cut)
    groups = [
        group.sort().values
        for group in (channels.tensor_split(cuts[1:]) if len(cuts) > 1 else ())
        if len(group) >= _SMALLEST_GROUP * rows.shape[1]
        or (are_scores(group) and highs[group].amax() > 1 / _GAP_BETWEEN_GROUPS)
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
