"""A bounded, seeded sample of the batches, for the work that comes after the one pass over them."""

import dataclasses
import heapq
import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fxq.execution.batches import Batch, samples_in
from fxq.execution.sample import cut, joined, leading, pieces, samples_at_once
from fxq.ir.graph import Graph

_MOST_SAMPLES = 512
_MOST_TOKENS = 1 << 15
_MOST_BYTES = 96 << 20
_PIECE = 8
_MOST_UNSORTED = 1024  # pieces

# Times the usual peak: that of a loud sample in any tensor, and of a quiet one in the first.
_LOUD, _QUIET = 1.5, 0.2
_MOST_LOUD, _MOST_QUIET = 4, 2
_FEWEST_FOR_EACH_EXTREME = 8


@dataclass(frozen=True)
class Sample:
    """A uniform sample would miss the rare inputs that set the ranges, so those are kept apart.

    Attributes:
        typical: drawn from all other inputs, in random order, so that any leading part is a sample too.
        extremes: the loudest and the quietest inputs.
        size: how many inputs there were in all.
    """

    typical: list[Batch]
    extremes: list[Batch]
    size: int

    @property
    def batches(self) -> list[Batch]:
        return [*self.typical, *self.extremes]

    def survey(self, samples: int) -> list[Batch]:
        """Batches that stand for all the data: so many typical samples, with their weight, and the extremes."""
        chosen = leading(self.typical, samples)
        weight = (self.size - sum(map(samples_in, self.extremes))) / sum(map(samples_in, chosen))
        return [*(dataclasses.replace(batch, weight=weight) for batch in chosen), *self.extremes]


@dataclass(order=True)
class _Piece:
    lot: float
    serial: int
    batch: Batch = field(compare=False)


@dataclass(frozen=True)
class _Extreme:
    """`index` is its place in the piece, or None if it is all of it."""

    batch: Batch
    peaks: Tensor
    serial: int
    index: int | None


class Reservoir:
    """Batches wait unsorted until they fill it, since sorting reads their peaks and so waits for the device.

    Args:
        fewest: the samples that it keeps even beyond its limits.
        piece: the most samples in one batch.
    """

    def __init__(self, *, fewest: int = 1, piece: int = _PIECE) -> None:
        self._fewest, self._piece = fewest, piece
        self._random, self._serials, self._size = random.Random(0), itertools.count(), 0
        self._kept: list[_Piece] = []
        self._extremes: list[_Extreme] = []
        self._unsorted: list[tuple[_Piece, Tensor | None]] = []
        self._unsorted_bytes = 0
        self._usual_peaks: Tensor | None = None

    def add(self, graph: Graph, batch: Batch, peaks: Tensor | None = None) -> None:
        """`peaks` are those that a `Calibrator` gives for it."""
        if self._unsorted_bytes > _MOST_BYTES or len(self._unsorted) > _MOST_UNSORTED:
            waiting = {piece.serial for piece, _ in self._unsorted}
            self._sort(graph)
            for piece in (piece for piece in self._kept if piece.serial in waiting):
                piece.batch = _copy(graph, piece.batch)  # a slice keeps the whole batch alive
        size = min(self._piece, samples_at_once(graph, batch))
        cuts = list(pieces(graph, _copy(graph, batch), size))  # a loader may reuse its buffers
        shares = [None] * len(cuts) if peaks is None else peaks.split(list(map(samples_in, cuts)))
        for part, share in zip(cuts, shares, strict=True):
            self._unsorted.append((_Piece(self._random.random(), next(self._serials), part), share))
        self._unsorted_bytes += sum(tensor.nbytes for tensor in batch.inputs)
        self._size += samples_in(batch)

    def sample(self, graph: Graph) -> Sample:
        self._sort(graph)
        extremes = self._extremes[: self._size // _FEWEST_FOR_EACH_EXTREME]
        typical = [batch for piece in sorted(self._kept) for batch in _without(graph, piece, extremes)]
        if len(typical) < min(len(self._kept), 2):  # the model takes only whole batches, and there are few
            return Sample([piece.batch for piece in sorted(self._kept)], [], self._size)
        return Sample(typical, joined(graph, (extreme.batch for extreme in extremes)), self._size)

    def _sort(self, graph: Graph) -> None:
        unsorted, self._unsorted, self._unsorted_bytes = self._unsorted, [], 0
        if measured := [(piece, peaks) for piece, peaks in unsorted if peaks is not None]:
            self._find_extremes(graph, measured)
        heapq.heapify(kept := self._kept + [piece for piece, _ in unsorted])
        load, samples = sum(_share(piece.batch) for piece in kept), sum(samples_in(piece.batch) for piece in kept)
        while load > 1 and len(kept) > 4 and samples - samples_in(kept[0].batch) >= self._fewest:
            dropped = heapq.heappop(kept).batch
            load, samples = load - _share(dropped), samples - samples_in(dropped)
        self._kept = kept

    def _find_extremes(self, graph: Graph, measured: Sequence[tuple[_Piece, Tensor]]) -> None:
        fresh = torch.cat([peaks for _, peaks in measured]).cpu()
        if self._usual_peaks is None:  # the mean serves where most samples leave a tensor zero
            self._usual_peaks = fresh.median(0).values + fresh.mean(0) / 100
        known, places = self._extremes, [(piece, i) for piece, peaks in measured for i in range(len(peaks))]
        peaks = torch.cat([*(extreme.peaks[None] for extreme in known), fresh])

        def extreme_at(row: int) -> _Extreme:
            if row < len(known):
                return known[row]
            piece, index = places[row - len(known)]
            [batch] = (alone := cut(graph, piece.batch, [slice(index, index + 1)])) or [piece.batch]
            return _Extreme(_copy(graph, batch), peaks[row].clone(), piece.serial, index if alone else None)

        found = map(extreme_at, _extreme_rows((peaks / self._usual_peaks).nan_to_num(1.0)))
        self._extremes = list({(extreme.serial, extreme.index): extreme for extreme in found}.values())


def _extreme_rows(loudness: Tensor) -> list[int]:
    """The most telling first. Among the loud ones, those go first that set a tensor's range."""
    highest, first = loudness.amax(1), loudness[:, 0]
    holders = set(loudness.argmax(0).tolist())
    loud = sorted((highest > _LOUD).nonzero().flatten().tolist(), key=lambda row: (row not in holders, -highest[row]))
    # Silence has no signal to lose.
    quiet = sorted(((first < _QUIET) & (first > 0)).nonzero().flatten().tolist(), key=lambda row: first[row])
    return list(dict.fromkeys([*loud[:1], *quiet[:_MOST_QUIET], *loud[:_MOST_LOUD]]))


def _without(graph: Graph, piece: _Piece, extremes: Sequence[_Extreme]) -> list[Batch]:
    """What is left of a piece, if anything."""
    if not (taken := {extreme.index for extreme in extremes if extreme.serial == piece.serial}):
        return [piece.batch]
    rest = [index for index in range(samples_in(piece.batch)) if index not in taken]
    return [] if None in taken or not rest else cut(graph, piece.batch, [rest]) or []


def _copy(graph: Graph, batch: Batch) -> Batch:
    return batch.with_inputs(graph, [tensor.clone() for tensor in batch.inputs])


def _share(batch: Batch) -> float:
    """Of the reservoir, by whichever limit this comes nearest to."""
    tokens = max((t.numel() for t in batch.inputs if t.dim() == 2 and not t.is_floating_point()), default=0)
    return max(
        samples_in(batch) / _MOST_SAMPLES, tokens / _MOST_TOKENS, sum(t.nbytes for t in batch.inputs) / _MOST_BYTES
    )
