"""Checking a file, with or without llama.cpp."""

from collections.abc import Sequence
from pathlib import Path

from fxq.backends.gguf.reference import ReferenceSession
from fxq.backends.gguf.session import LlamaCppSession
from fxq.checkpoints.artifact import DecoderArtifact
from fxq.execution.batches import Batch
from fxq.execution.comparing import Comparison
from fxq.numerics.quantizers import DynamicQuantizer


class GgufArtifact(DecoderArtifact):
    def check(self) -> str | None:
        """Always with the stand-in, so that the verdict does not depend on what is installed."""
        (weights_alone := self.graph._fork())._adopt(None)
        for op in list(weights_alone.operations.values()):
            if isinstance(op.quantizer, DynamicQuantizer):
                weights_alone.remove(op)
        return _ReadBack(self.backend, weights_alone, self.path).check()

    def fitted(self, batches: Sequence[Batch], **limits: int) -> Sequence[Batch]:
        fitted = super().fitted(batches, **limits)
        if not isinstance(session := self.session, LlamaCppSession):
            return fitted

        def retokenized(batch: Batch) -> Batch:
            named = dict(zip(self.graph.inputs, batch.inputs, strict=True))
            named["input_ids"] = named["input_ids"].new_tensor([session.retokenized(named["input_ids"][0].tolist())])
            return Batch.of(self.graph, [*named.values()])

        return list(map(retokenized, fitted))


class _ReadBack(DecoderArtifact):
    """Its graph rounds no inputs, so the file must give nearly the same numbers."""

    def open(self, path: Path) -> ReferenceSession:
        return ReferenceSession(path)

    def diagnose(self, comparison: Comparison) -> tuple[str | None, str | None]:
        return comparison.differing_output(self.session.exact_db), None
