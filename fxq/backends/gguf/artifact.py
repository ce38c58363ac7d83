"""Checking a file, with or without llama.cpp."""

from collections.abc import Sequence

from fxq.backends.gguf.reference import ReferenceSession
from fxq.backends.gguf.session import LlamaCppSession
from fxq.checkpoints.artifact import DecoderArtifact
from fxq.execution.batches import Batch
from fxq.numerics.quantizers import DynamicQuantizer


class GgufArtifact(DecoderArtifact):
    def check(self) -> str | None:
        """With the stand-in, which rounds no inputs, so that the verdict does not depend on what is installed."""
        (weights_alone := self.graph._fork())._adopt(None)
        for op in list(weights_alone.operations.values()):
            if isinstance(op.quantizer, DynamicQuantizer):
                weights_alone.remove(op)
        read_back = DecoderArtifact(self.backend, weights_alone, self.path)
        read_back.session = ReferenceSession(self.path)
        return read_back.check()

    def fitted(self, batches: Sequence[Batch], most_tokens: int = 128) -> Sequence[Batch]:
        fitted = super().fitted(batches, most_tokens)
        if not isinstance(session := self.session, LlamaCppSession):
            return fitted

        def retokenized(batch: Batch) -> Batch:
            named = dict(zip(self.graph.inputs, batch.inputs, strict=True))
            named["input_ids"] = named["input_ids"].new_tensor([session.retokenized(named["input_ids"][0].tolist())])
            return Batch.of(self.graph, [*named.values()])

        return list(map(retokenized, fitted))
