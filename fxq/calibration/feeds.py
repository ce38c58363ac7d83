"""Batches as a graph's flat inputs, and which of their positions are padding."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fxq.capture.batches import Select, each_batch, no_batches
from fxq.capture.tracing import binder_for
from fxq.ir.graph import Graph


@dataclass(frozen=True, eq=False)
class Feed:
    """One batch. `real` is a (batch, length) mask of the positions that are not padding."""

    inputs: tuple[Tensor, ...]
    real: Tensor | None

    @staticmethod
    def of(graph: Graph, inputs: Sequence[Tensor]) -> "Feed":
        for described, tensor in zip(graph._signature.inputs, inputs, strict=True):
            is_binary = tensor.dim() == 2 and not tensor.is_floating_point()
            # Only the name tells a mask's polarity: these are the conventions of transformers and of torch.nn.
            if is_binary and re.fullmatch(r"(.*_)?attention_mask|.*padding_mask", described.name):
                return Feed(tuple(inputs), tensor == 0 if "padding" in described.name else tensor > 0)
        return Feed(tuple(inputs), None)

    @staticmethod
    def bound(graph: Graph, arguments: Mapping[str, Any]) -> "Feed":
        return Feed.of(graph, [tensor.detach() for tensor in graph._signature.flatten(arguments)])

    @cached_property
    def real_positions(self) -> Tensor:
        """Indices into the flattened mask."""
        assert self.real is not None
        return self.real.flatten().nonzero().squeeze(1)

    def to(self, device: torch.device) -> "Feed":
        if all(tensor.device == device for tensor in self.inputs):
            return self
        real = None if self.real is None else self.real.to(device)
        return Feed(tuple(tensor.to(device) for tensor in self.inputs), real)

    def real_rows(self, values: Tensor) -> Tensor | None:
        """The mask for all but the last axis of `values`, if those are the batch's positions."""
        if self.real is not None and values.shape[:-1] in (self.real.shape, (self.real.numel(),)):
            return self.real.reshape(values.shape[:-1])
        return None

    def without_padding(self, values: Tensor) -> Tensor:
        """Padding becomes zero, which every range holds anyway."""
        return values if (real := self.real_rows(values)) is None else values.where(real.unsqueeze(-1), 0)


def feeds_from(graph: Graph, batches: Iterable[Any], inputs: Select | None = None) -> Iterator[Feed]:
    bind, feed = binder_for(graph, inputs), None
    for batch in each_batch(batches):
        yield (feed := batch if isinstance(batch, Feed) else Feed.bound(graph, bind(batch)))
    if feed is None:
        raise no_batches()
