"""Binding the user's batches to a graph's inputs, and cutting them to size."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxq.capture.batches import Select, each_batch, no_batches
from fxq.capture.tracing import binder_for
from fxq.errors import FxqError
from fxq.execution.batches import Batch, samples_in
from fxq.execution.padding import learn_padding, may_be_mask
from fxq.execution.rows import refers_to_rows
from fxq.ir.graph import Graph
from fxq.rewrite.bags import reads_offsets

_MOST_OUTPUT_VALUES = 1 << 24


def batch_from(graph: Graph, arguments: Mapping[str, Any]) -> Batch:
    inputs = [tensor.detach() for tensor in graph._signature.flatten(arguments)]
    if graph._padding is None and any(map(may_be_mask, graph.inputs, inputs)):
        for piece in pieces(graph, Batch(tuple(inputs)), 2):
            learn_padding(graph, piece)
    return Batch.of(graph, inputs)


def batches_from(graph: Graph, batches: Iterable[Any], inputs: Select | None = None) -> Iterator[Batch]:
    bind, is_empty = binder_for(graph, inputs), True
    for batch in each_batch(batches):
        is_empty = False
        yield from [batch] if isinstance(batch, Batch) else (batch_from(graph, call) for call in bind.calls([batch]))
    if is_empty:
        raise no_batches()


def leading(batches: Iterable[Batch], samples: int) -> list[Batch]:
    """The fewest leading batches that hold `samples`, or all."""
    taken = []
    for batch in batches:
        taken.append(batch)
        if (samples := samples - samples_in(batch)) <= 0:
            break
    return taken


def pieces(graph: Graph, batch: Batch, size: int) -> Iterator[Batch]:
    """`batch` cut along its batch axis, if the graph allows that."""
    choices = [slice(start, start + size) for start in range(0, samples_in(batch), size)]
    cuts = cut(graph, batch, choices) if len(choices) > 1 else None
    return iter(cuts or [batch.with_inputs(graph, batch.inputs)])


def output_values(graph: Graph, batch: Batch) -> float:
    """About how many it gives. Those of a language model soon run to gigabytes."""
    growth = batch.inputs[0].numel() / max(1, math.prod(graph._signature.inputs[0].shape))
    return growth * sum(math.prod(size or 1 for size in output.shape) for output in graph.outputs.values())


def samples_at_once(graph: Graph, batch: Batch) -> int:
    """How many like these give outputs that are still small."""
    return max(1, int(samples_in(batch) * _MOST_OUTPUT_VALUES / max(1, output_values(graph, batch))))


def cut(graph: Graph, batch: Batch, choices: Iterable[slice | list[int]]) -> list[Batch] | None:
    """A batch for each choice of samples, or None if the graph does not take them all."""
    if (axes := _batch_axes(graph, batch)) is None:
        return None
    cuts = [
        [t if axis is None else t[*[slice(None)] * axis, chosen] for t, axis in zip(batch.inputs, axes, strict=True)]
        for chosen in choices
    ]
    return [batch.with_inputs(graph, inputs) for inputs in cuts] if all(_takes(graph, c) for c in cuts) else None


def joined(graph: Graph, batches: Iterable[Batch]) -> list[Batch]:
    """Those that are alike but for their number of samples as one, where the graph allows that. It saves launches."""
    groups: dict[object, list[Batch]] = defaultdict(list)
    for batch in batches:
        is_stacked = set(_batch_axes(graph, batch) or ()) == {0}
        groups[(batch.weight, *(t.shape[1:] for t in batch.inputs)) if is_stacked else batch].append(batch)
    found = []
    for first, *others in groups.values():
        inputs = [torch.cat(parts) for parts in zip(*(f.inputs for f in (first, *others)), strict=True) if others]
        whole = first.with_inputs(graph, inputs) if others and _takes(graph, inputs) else None
        found += [whole] if whole and samples_in(whole) <= samples_at_once(graph, whole) else [first, *others]
    return found


def _batch_axes(graph: Graph, batch: Batch) -> list[int | None] | None:
    """Of each input, or None if the samples cannot be parted."""
    described, count = graph._signature.inputs, samples_in(batch)
    if (
        not (first := described[0].axes.get(0))
        or reads_offsets(graph)
        or graph._derived(refers_to_rows, refers_to_rows)
    ):
        return None
    return [
        next((axis for axis, name in d.axes.items() if name == first or (axis == 0 and len(t) == count)), None)
        for d, t in zip(described, batch.inputs, strict=True)
    ]


def _takes(graph: Graph, inputs: Sequence[Tensor]) -> bool:
    try:
        graph._signature.check(inputs)
    except FxqError:
        return False
    return True


def resized(graph: Graph, tensors: Sequence[Tensor], sizes: Mapping[str, int]) -> Batch:
    """Cut or repeated, to these sizes of dynamic axes and to the graph's own of the others; in the graph's types."""
    fitted = []
    for tensor, described in zip(tensors, graph._signature.inputs, strict=True):
        for axis, present in enumerate(tensor.shape):
            size = sizes.get(described.axes[axis], present) if axis in described.axes else described.shape[axis]
            if present not in (0, size):
                tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % present)
        fitted.append(tensor.to(described.dtype))
    return Batch.of(graph, fitted)
