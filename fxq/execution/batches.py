"""Batches as a graph's flat inputs, and which of their positions are padding."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from fxq.ir.graph import Graph
from fxq.ir.views import Operation, Variable


@dataclass(frozen=True)
class Padding:
    """Which input marks padding, and with what. It holds for what derives from `owners` and from none of `others`.

    `trimmable` are the inputs that can lose the padding at their end together, with no change to the result. It
    `is_idle` if linear layers may leave it out, with no change either.
    """

    mask: int
    is_real_if_set: bool
    owners: tuple[int, ...]
    others: tuple[int, ...]
    trimmable: tuple[int, ...] = ()
    is_idle: bool = False

    def variables(self, graph: Graph) -> set[Variable]:
        inputs = list(graph.inputs.values())
        owned, foreign = ({inputs[index] for index in indexes} for indexes in (self.owners, self.others))
        for op in graph.operations.values():
            for derived in (owned, foreign):
                if not derived.isdisjoint(op.inputs):
                    derived.update(output for output in op.outputs if output.is_tensor)
        return owned - foreign

    def linear_layers(self, graph: Graph) -> set[Operation]:
        """Those that read a row for each position."""
        shape, variables = list(graph.inputs.values())[self.mask].shape, self.variables(graph)
        linear = (op for op in graph.operations.values() if op.type == "linear" and op["input"] in variables)
        return {op for op in linear if op["input"].shape[:-1] in (shape, (math.prod(shape),))}


@dataclass(frozen=True, eq=False)
class Batch:
    """One batch.

    Attributes:
        inputs: its tensors, in the order of the graph's inputs.
        real: a (batch, length) mask of the positions that are not padding.
        weight: how many samples of the data each of its own stands for.
        has_batch_axis: false for one image of a list.
        skips_padding: whether linear layers leave out its padding. Such a run cannot stand for the file's.
    """

    inputs: tuple[Tensor, ...]
    real: Tensor | None = None
    weight: float = 1.0
    has_batch_axis: bool = True
    skips_padding: bool = False

    @staticmethod
    def of(graph: Graph, inputs: Sequence[Tensor], weight: float = 1.0) -> "Batch":
        if not isinstance(padding := graph._padding, Padding):
            return Batch(tuple(inputs), None, weight, not graph._signature.parameters.image_by_image)
        return Batch(tuple(inputs), (inputs[padding.mask] != 0) == padding.is_real_if_set, weight)

    def with_inputs(self, graph: Graph, inputs: Sequence[Tensor]) -> "Batch":
        """Of its own kind and weight."""
        return dataclasses.replace(Batch.of(graph, inputs, self.weight), skips_padding=self.skips_padding)

    @cached_property
    def real_positions(self) -> Tensor:
        """Indices into the flattened mask."""
        assert self.real is not None
        return self.real.flatten().nonzero().squeeze(1)

    def to(self, device: torch.device) -> "Batch":
        if all(tensor.device == device for tensor in self.inputs):
            return self
        real = None if self.real is None else self.real.to(device)
        return dataclasses.replace(self, inputs=tuple(tensor.to(device) for tensor in self.inputs), real=real)

    def at(self, variable: Variable) -> "Batch":
        """Without its mask, unless that holds for `variable`."""
        graph = variable.graph
        if self.real is None or (graph._padding and variable in graph._derived(Padding, graph._padding.variables)):
            return self
        return dataclasses.replace(self, real=None)

    def by_sample(self, values: Tensor) -> Tensor:
        """With a first axis that runs over the samples or, if none seems to, has size 1. The last axis stays last."""
        count = samples_in(self)
        if count in values.shape[:-1]:
            return values.movedim(values.shape.index(count), 0)
        return values.unflatten(0, (count, -1)) if values.dim() and not len(values) % count else values.unsqueeze(0)

    def real_rows(self, values: Tensor) -> Tensor | None:
        """The mask for all but the last axis of `values`, if those are the batch's positions."""
        if self.real is not None and values.shape[:-1] in (self.real.shape, (self.real.numel(),)):
            return self.real.reshape(values.shape[:-1])
        return None

    def sparing(self, op: Operation, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, which computes `op`, but not for the padding if that may be skipped."""
        padding = op.graph._padding
        skips = self.skips_padding and padding and op in op.graph._derived(Padding.linear_layers, padding.linear_layers)
        return partial(self._at_real_rows, function) if skips else function

    def _at_real_rows(self, function: Callable[..., Tensor], values: Tensor, *others: Any) -> Tensor:
        """Padding repeats the last real row. Zeros could become NaN, as in a division by their norm."""
        if (real := self.real_rows(values)) is None or not len(self.real_positions):
            return function(values, *others)
        return function(self.rows(values), *others).index_select(0, self._last_real_rows).unflatten(0, real.shape)

    def without_padding(self, values: Tensor) -> Tensor:
        """Padding becomes zero, which every range holds anyway."""
        return values if (real := self.real_rows(values)) is None else values.where(real.unsqueeze(-1), 0)

    def refilled(self, values: Tensor) -> Tensor:
        """Padding repeats the sample's real positions. Unlike `rows`, this does not wait for the device."""
        if self.real_rows(values) is None:
            return values
        return values.flatten(0, -2).index_select(0, self._refilling).view(values.shape)

    def rows(self, values: Tensor, axis: int = -1) -> Tensor:
        """A row of channels, which lie along `axis`, for each position that is not padding."""
        rows = values.movedim(axis, -1).reshape(-1, values.shape[axis])
        return rows[self.real_positions.to(rows.device)] if axis == -1 and self.real_rows(values) is not None else rows

    @cached_property
    def _last_real_rows(self) -> Tensor:
        assert self.real is not None
        return self.real.flatten().cumsum(0).sub_(1).clamp_(min=0)

    @cached_property
    def _refilling(self) -> Tensor:
        assert self.real is not None
        places = torch.arange(self.real.numel(), device=self.real.device).view(self.real.shape)
        real_first, lengths = self.real.int().argsort(dim=1, descending=True, stable=True), self.real.sum(1, True)
        sources = places[:, :1] + real_first.gather(1, places[:1] % lengths.clamp(min=1))
        # A sample that is all padding repeats the longest.
        return sources.where(lengths > 0, sources.index_select(0, lengths.argmax(0))).flatten()


def samples_in(batch: Batch) -> int:
    return max(1, len(batch.inputs[0])) if batch.has_batch_axis and batch.inputs and batch.inputs[0].dim() else 1
