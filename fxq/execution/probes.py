"""Small inputs to check a file on, at two sizes of each dynamic axis."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from fxq.errors import FxqError
from fxq.execution.batches import Batch
from fxq.execution.executor import Executor
from fxq.execution.sample import resized
from fxq.ir.graph import Graph
from fxq.ir.signature import Input


def first_probes(graph: Graph) -> Iterator[Batch]:
    """The best first. A loaded model has no real data, and may not take just any values."""
    if graph._sample:
        yield resized(graph, graph._sample, {})
    random, inputs = torch.Generator().manual_seed(0), graph._signature.inputs
    batch = inputs[0].axes.get(0, "")
    for made_up in ([_made_up(spec, random) for spec in inputs], [torch.ones(spec.shape) for spec in inputs]):
        batches = (resized(graph, made_up, sizes) for sizes in ({batch: 2}, {}))
        yield next(bound_batch for bound_batch in batches if _fits(graph, bound_batch))


def second_probes(graph: Graph, first: Batch) -> Iterator[Batch]:
    """With every dynamic axis at another size, where the model allows one. Smaller sizes come first."""
    pairs = zip(graph._signature.inputs, first.inputs, strict=True)
    present = {name: tensor.shape[axis] for described, tensor in pairs for axis, name in described.axes.items()}
    for smaller in (True, False):
        sizes: dict[str, int] = {}
        for name, size in present.items():
            others = (size - 1, size * 3 // 4, size // 2) * smaller + (size + 1, size * 2)
            fitting = (n for n in others if n > 0 and _fits(graph, resized(graph, first.inputs, sizes | {name: n})))
            sizes[name] = next(fitting, size)
        if sizes != present:
            yield resized(graph, first.inputs, sizes)


def first_that_runs(simulation: Executor, batches: Iterable[Batch]) -> tuple[Batch, list[Any]] | None:
    """With its outputs."""
    for batch in batches:
        with suppress(FxqError):
            return batch, simulation(batch)
    return None


def _made_up(described: Input, random: torch.Generator) -> Tensor:
    if "mask" in described.name.lower():
        return torch.ones(described.shape) * ("pad" not in described.name.lower())
    noise = torch.randn(described.shape, generator=random)
    return noise if described.dtype.is_floating_point or described.dtype.is_complex else noise > 0


def _fits(graph: Graph, batch: Batch) -> bool:
    with suppress(FxqError):
        graph._signature.check(batch.inputs)
        return True
    return False
