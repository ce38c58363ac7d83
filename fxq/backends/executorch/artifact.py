"""Checking a .pte file at the sizes that it takes."""

from collections.abc import Sequence
from pathlib import Path

from fxq.backends.executorch.session import PteSession
from fxq.backends.executorch.sizes import with_bounds
from fxq.execution.artifacts import Artifact
from fxq.execution.batches import Batch
from fxq.execution.sample import pieces, resized
from fxq.ir.graph import Graph
from fxq.planning.backend import Backend


class PteArtifact(Artifact):
    session: PteSession

    def __init__(self, backend: Backend, graph: Graph, path: Path) -> None:
        super().__init__(backend, graph, path)
        sizes, self._bounds = self.session.description.sizes, self.session.description.bounds
        self._batched, self.graph, self.float_options = graph, graph._fork(), {"bounds": self._bounds}
        self.graph._signature = with_bounds(graph._signature.with_sizes(sizes), self._bounds)
        self._most_samples = (sizes | self._bounds).get(graph._signature.inputs[0].axes.get(0, ""))
        if graph._sample:
            self.graph._sample = self._within_bounds(Batch.of(graph, graph._sample)).inputs

    def fitted(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        """A large batch is split, so that no sample goes unused."""
        if self._most_samples:
            batches = [piece for batch in batches for piece in pieces(self._batched, batch, self._most_samples)]
        return list(map(self._within_bounds, batches))

    def _within_bounds(self, batch: Batch) -> Batch:
        pairs = zip(self.graph._signature.inputs, batch.inputs, strict=True)
        sizes = {name: min(t.shape[axis], self._bounds[name]) for spec, t in pairs for axis, name in spec.axes.items()}
        return Batch.of(self.graph, resized(self.graph, batch.inputs, sizes).inputs, batch.weight)
