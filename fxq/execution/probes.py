"""Small inputs to check a file on, at two sizes of each dynamic axis."""

from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxq.errors import FxqError
from fxq.execution.batches import Batch
from fxq.execution.executor import Executor, watching_randomness
from fxq.execution.sample import output_values, resized
from fxq.ir.graph import Graph
from fxq.ir.signature import Input

_MOST_OUTPUT_VALUES = 1 << 22


class Probes(NamedTuple):
    """Batches with the simulation's outputs, and why no file can be judged by them, if so."""

    results: list[tuple[Batch, list[Any]]]
    obstacle: str | None


def simulated_probes(graph: Graph, acting: bool | Set[nn.Module] = True) -> Probes:
    """Get them before the file is opened, so that the simulation and the runtime do not take memory at once."""
    simulation = Executor(graph, quantized=acting)
    with watching_randomness(graph.device) as was_random:
        candidates = (one for batch in first_probes(graph) for one in dict.fromkeys([_shortened(graph, batch), batch]))
        if (first := first_that_runs(simulation, candidates)) is None:
            return Probes([], "it needs real data; use fxq.verify")
        second = first_that_runs(simulation, second_probes(graph, first[0]))
        return Probes([first, second] if second else [first], "its result is random" if was_random() else None)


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


def _shortened(graph: Graph, batch: Batch) -> Batch:
    """Where its outputs would be large, and the model takes shorter inputs."""
    while output_values(graph, batch) > _MOST_OUTPUT_VALUES:
        pairs = zip(graph._signature.inputs, batch.inputs, strict=True)
        halves = {name: -(-tensor.shape[axis] // 2) for one, tensor in pairs for axis, name in one.axes.items() if axis}
        shorter = resized(graph, batch.inputs, halves)
        if output_values(graph, shorter) == output_values(graph, batch) or not _fits(graph, shorter):
            break
        batch = shorter
    return batch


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
