"""The error at the model's output that some quantizers cause when no other acts."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

from torch import nn

from fxq._support.progress import track
from fxq.execution.batches import Batch
from fxq.execution.frontier import Frontier
from fxq.execution.meter import Error
from fxq.execution.reference import Reference
from fxq.ir.graph import Graph

K = TypeVar("K", bound=Hashable)


def errors_alone(graph: Graph, batches: Sequence[Batch], groups: Mapping[K, set[nn.Module]]) -> dict[K, Error]:
    """For each group of quantizers. What lies before a group is computed once for all."""
    reference, frontier = Reference(graph, batches), Frontier(graph, batches)
    steps = frontier.executor.steps
    first_step: dict[object, int] = {op.quantizer: index for index, op in reversed(list(enumerate(steps)))}
    starts = {key: min(map(first_step.__getitem__, group), default=0) for key, group in groups.items()}
    found = {}
    for key in track(sorted(starts, key=starts.__getitem__), "Measuring layers"):
        frontier.run_until(steps[starts[key]])
        found[key] = reference.error(frontier.fork(groups[key]).finish())
    return found
