"""Binding the user's batches to a graph's inputs, and cutting them to size."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxq.capture.batches import Select, each_batch, no_batches
from fxq.capture.tracing import binder_for
from fxq.errors import FxqError
from fxq.execution.feeds import Feed, samples_in
from fxq.execution.padding import learn_padding, may_be_mask
from fxq.execution.rows import refers_to_rows
from fxq.ir.graph import Graph
from fxq.rewrite.bags import reads_offsets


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


def example_samples(graph: Graph) -> int:
    """How many samples the shapes of the graph's variables are for."""
    shape = graph._signature.inputs[0].shape
    return (shape[0] or 1) if shape else 1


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
    cuts = cut(graph, feed, [slice(start, start + size) for start in range(0, samples_in(feed), size)])
    return iter(cuts or [Feed.of(graph, feed.inputs, feed.weight)])


def cut(graph: Graph, feed: Feed, choices: Iterable[slice | list[int]]) -> list[Feed] | None:
    """A feed for each choice of samples, or None if the graph does not take them all."""
    if (axes := _batch_axes(graph, feed)) is None:
        return None
    cuts = [
        [t if axis is None else t[*[slice(None)] * axis, chosen] for t, axis in zip(feed.inputs, axes, strict=True)]
        for chosen in choices
    ]
    return [Feed.of(graph, inputs, feed.weight) for inputs in cuts] if all(_takes(graph, c) for c in cuts) else None


def joined(graph: Graph, feeds: Iterable[Feed]) -> list[Feed]:
    """Those that are alike but for their number of samples as one, where the graph allows that. It saves launches."""
    groups: dict[object, list[Feed]] = defaultdict(list)
    for feed in feeds:
        is_stacked = set(_batch_axes(graph, feed) or ()) == {0}
        groups[(feed.weight, *(t.shape[1:] for t in feed.inputs)) if is_stacked else feed].append(feed)
    found = []
    for first, *others in groups.values():
        inputs = [torch.cat(parts) for parts in zip(*(f.inputs for f in (first, *others)), strict=True) if others]
        found += [Feed.of(graph, inputs, first.weight)] if others and _takes(graph, inputs) else [first, *others]
    return found


def _batch_axes(graph: Graph, feed: Feed) -> list[int | None] | None:
    """Of each input, or None if the samples cannot be parted."""
    described, count = graph._signature.inputs, samples_in(feed)
    if (
        not (first := described[0].axes.get(0))
        or reads_offsets(graph)
        or graph._derived(refers_to_rows, refers_to_rows)
    ):
        return None
    return [
        next((axis for axis, name in d.axes.items() if name == first or (axis == 0 and len(t) == count)), None)
        for d, t in zip(described, feed.inputs, strict=True)
    ]


def _takes(graph: Graph, inputs: Sequence[Tensor]) -> bool:
    try:
        graph._signature.check(inputs)
    except FxqError:
        return False
    return True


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
