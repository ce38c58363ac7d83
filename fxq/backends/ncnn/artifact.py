"""Checking ncnn's files, and the float graph beside them."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from fxq.errors import FxqError
from fxq.execution.artifacts import Artifact
from fxq.execution.batches import Batch
from fxq.execution.comparing import Comparison
from fxq.execution.sample import pieces
from fxq.ir.graph import Graph
from fxq.onnx.artifact import OnnxArtifact
from fxq.onnx.dialect import Dialect
from fxq.onnx.reading import is_intact


class NcnnArtifact(OnnxArtifact):
    float_options = {"format": "ncnn"}  # noqa: RUF012

    def __init__(self, backend: Dialect, graph: Graph, path: Path) -> None:
        super().__init__(backend, graph, path)
        self._batched, self.is_for_toolchain, self.payload = graph, True, path.with_suffix(".bin")
        self._files = path.with_suffix(".param"), self.payload

    def check(self) -> str | None:
        not_run = super().check()
        if not self.payload.exists():  # for lack of the converter
            return not_run
        return Artifact.check(self) if importlib.util.find_spec("ncnn") else "install the 'ncnn' extra for that"

    def fitted(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        """Its files take one sample, and none should go unused."""
        return super().fitted([one for batch in batches for one in pieces(self._batched, batch, 1)])

    def compare(self, batches: Sequence[Batch]) -> Comparison:
        if missing := next((file for file in self._files if not file.is_file()), None):
            raise FxqError(f"There is no {missing}, which is what ncnn runs. Export again, with the 'ncnn' extra.")
        return Artifact.compare(self, batches)

    def diagnose(self, comparison: Comparison) -> tuple[str | None, str | None]:
        altered = next((file.name for file in self._files if not is_intact(self.model, file)), None)
        return (altered, None) if altered else super().diagnose(comparison)
