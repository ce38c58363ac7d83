"""The one pass over the user's batches, during which it may turn out that more axes are dynamic."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fxq._support.distributed import failing_together, gathered, is_merging
from fxq._support.internals import tree_map_only
from fxq.calibration.calibrator import Calibrator
from fxq.calibration.reservoir import Reservoir
from fxq.capture.axes import Axes
from fxq.capture.batches import no_batches
from fxq.errors import FxqError
from fxq.execution.batches import Batch
from fxq.execution.executor import Observers
from fxq.execution.padding import without_idle_padding
from fxq.execution.sample import batch_from
from fxq.ir.graph import Graph
from fxq.ir.signature import ShapeMismatchError

Arguments = Mapping[str, Any]


class FirstPass:
    """Calibrates the graph that `build` captures and places, given an example and the axes to leave free.

    `observers` gives further ones for each capture.

    Attributes:
        graph: the calibrated graph.
        sample: a bounded sample of the batches.
    """

    def __init__(
        self,
        build: Callable[[Arguments, Axes], Graph],
        calls: Iterator[Arguments],
        ranges: str,
        observers: Callable[[Graph], Observers],
        *,
        keeps_unreached: bool,
    ) -> None:
        with failing_together():
            first = next(calls, None)
        examples = gathered(tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), first))
        if (example := next((example for example in examples if example is not None), None)) is None:
            raise no_batches()
        self._example, self._build, self._observers_of, reservoir = example, build, observers, Reservoir()
        self._varying: Axes = {}
        with failing_together():
            self._capture()
            self._calibrator = Calibrator(self.graph, ranges)
            # A rank whose shard is empty repeats the example, which moves no extreme.
            for index, arguments in enumerate(itertools.chain([example if first is None else first], calls)):
                try:
                    batch = self._bound(arguments)
                    batch = without_idle_padding(self.graph, batch)
                    reservoir.add(self.graph, batch, self._calibrator.observe(batch, self._observers))
                except FxqError as error:
                    raise FxqError(f"In batch {index} (counting from 0): {error}") from error
        if is_merging():
            self._agree()
        self._calibrator.finish(keeps_unreached=keeps_unreached)
        self.sample = reservoir.sample(self.graph)

    def _capture(self) -> None:
        self.graph = self._build(self._example, self._varying)
        self._observers = self._observers_of(self.graph)

    def _bound(self, arguments: Arguments) -> Batch:
        try:
            return batch_from(self.graph, arguments)
        except ShapeMismatchError as mismatch:
            if not self._free(mismatch.differing):
                raise
        return batch_from(self.graph, arguments)

    def _free(self, axes: Mapping[str, Any]) -> bool:
        """Capture again with these axes dynamic. Returns whether the statistics so far still apply."""
        for name, indices in axes.items():
            self._varying.setdefault(name, {}).update(dict.fromkeys(indices, ""))
        self._capture()
        return self._calibrator.move_to(self.graph)

    def _agree(self) -> None:
        """Give every rank the same graph."""
        seen = gathered(self._varying)
        everywhere = {
            name: {axis for varying in seen for axis in varying.get(name, ())} for axes in seen for name in axes
        }
        with failing_together():
            if any(axes - self._varying.get(name, {}).keys() for name, axes in everywhere.items()) and not self._free(
                everywhere
            ):
                raise FxqError("The ranks' batches differ in a size that changes the model. Pad them alike.")
        if len(set(gathered(_fingerprint(self.graph)))) > 1:
            raise FxqError(
                "The ranks hold different weights. Load or seed them alike, or pass distributed=False to quantize "
                "each by itself."
            )


def _fingerprint(graph: Graph) -> bytes:
    digest = hashlib.sha256()
    for parameter in graph.parameters():
        # Coarse, since folding may round its last bit otherwise on another processor.
        digest.update(parameter.detach().flatten()[:64].sign().to("cpu", torch.int8).numpy().data)
    return digest.digest()
