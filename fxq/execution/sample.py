"""From batches to feeds, and a bounded, seeded sample of them for the work that comes after the one pass."""

import heapq
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxq.capture.batches import Select, each_batch, no_batches
from fxq.capture.tracing import binder_for
from fxq.errors import FxqError
from fxq.execution.feeds import Feed
from fxq.execution.padding import learn_padding, may_be_mask
from fxq.ir.graph import Graph
from fxq.rewrite.bags import reads_offsets

_MOST_SAMPLES = 512
_MOST_TOKENS = 1 << 15
_MOST_BYTES = 96 << 20
_PIECE = 8


class Reservoir:
    """Keeps a uniform sample of the pieces of batches that pass through it."""

    def __init__(self) -> None:
        self._random, self._order = random.Random(0), itertools.count()
        self._kept: list[tuple[float, int, Feed]] = []
        self._load = 0.0

    def add(self, graph: Graph, feed: Feed) -> dict[Feed, int]:
        """Returns the pieces that are kept for now, each with the index of its first sample in `feed`."""
        starts, start = {}, 0
        for piece in pieces(graph, feed, _PIECE):
            # A copy, since a loader may reuse its buffers, and a slice would keep the whole batch alive.
            copy = Feed.of(graph, [tensor.clone() for tensor in piece.inputs])
            heapq.heappush(self._kept, (self._random.random(), next(self._order), copy))
            starts[copy], start = start, start + samples_in(copy)
            self._load += _share(copy)
            while self._load > 1 and len(self._kept) > 4:
                self._load -= _share(dropped := heapq.heappop(self._kept)[2])
                starts.pop(dropped, None)
        return starts

    def feeds(self) -> list[Feed]:
        """In random order, so that any leading part is a sample too."""
        return [feed for *_, feed in sorted(self._kept)]


def feed_from(graph: Graph, arguments: Mapping[str, Any]) -> Feed:
    inputs = [tensor.detach() for tensor in graph._signature.flatten(arguments)]
    if graph._padding is None and any(map(may_be_mask, graph.inputs, inputs)):
        for piece in pieces(graph, Feed(tuple(inputs)), 2):
            learn_padding(graph, piece)
    return Feed.of(graph, inputs)


def feeds_from(graph: Graph, batches: Iterable[Any], inputs: Select | None = None) -> Iterator[Feed]:
    bind, feed = binder_for(graph, inputs), None
    for batch in each_batch(batches):
        yield (feed := batch if isinstance(batch, Feed) else feed_from(graph, bind(batch)))
    if feed is None:
        raise no_batches()


def sample_from(graph: Graph, batches: Iterable[Any]) -> list[Feed]:
    if isinstance(batches, list) and batches and isinstance(batches[0], Feed):
        return batches
    reservoir = Reservoir()
    for feed in feeds_from(graph, batches):
        reservoir.add(graph, feed)
    return reservoir.feeds()


def samples_in(feed: Feed) -> int:
    return max(1, len(feed.inputs[0])) if feed.inputs[0].dim() else 1


def leading(feeds: Iterable[Feed], samples: int) -> list[Feed]:
    """The fewest leading feeds that hold `samples`, or all."""
    taken = []
    for feed in feeds:
        taken.append(feed)
        if (samples := samples - samples_in(feed)) <= 0:
            break
    return taken


def pieces(graph: Graph, feed: Feed, size: int) -> Iterator[Feed]:
    """`feed` cut along its batch axis, if the graph allows that."""
    described, count = graph._signature.inputs, samples_in(feed)
    batch = None if reads_offsets(graph) else described[0].axes.get(0)
    axes = [
        next((axis for axis, name in d.axes.items() if name == batch or (axis == 0 and len(t) == count)), None)
        for d, t in zip(described, feed.inputs, strict=True)
    ]
    cuts = [
        [
            t if axis is None else t.narrow(axis, start, min(size, count - start))
            for t, axis in zip(feed.inputs, axes, strict=True)
        ]
        for start in (range(0, count, size) if batch else ())
    ]
    try:
        for cut in cuts:
            graph._signature.check(cut)
    except FxqError:
        cuts = []
    return (Feed.of(graph, cut) for cut in cuts or [list(feed.inputs)])


def _share(feed: Feed) -> float:
    """Of the reservoir, by whichever limit this comes nearest to."""
    tokens = max((t.numel() for t in feed.inputs if t.dim() == 2 and not t.is_floating_point()), default=0)
    return max(
        samples_in(feed) / _MOST_SAMPLES, tokens / _MOST_TOKENS, sum(t.nbytes for t in feed.inputs) / _MOST_BYTES
    )


def resized(graph: Graph, tensors: Sequence[Tensor], sizes: Mapping[str, int]) -> Feed:
    """Cut or repeated, to these sizes of dynamic axes and to the graph's own of the others; in the graph's types."""
    fitted = []
    for tensor, described in zip(tensors, graph._signature.inputs, strict=True):
        for axis, present in enumerate(tensor.shape):
            size = sizes.get(described.axes[axis], present) if axis in described.axes else described.shape[axis]
            if present not in (0, size):
                tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % present)
        fitted.append(tensor.to(described.dtype))
    return Feed.of(graph, fitted)
