"""Comparing a checkpoint, in a runtime that takes tokens alone, with the graph that it came from."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fxq.errors import FxqError
from fxq.execution.comparing import Comparison
from fxq.execution.decoders import LogitsArtifact


class DecoderArtifact(LogitsArtifact):
    """Its session maps `[input_ids]`, of one row without padding, to `[logits]` of the last so many positions."""

    def check(self) -> str | None:
        comparison = self._on_probe()
        if self.diagnose(comparison)[0]:
            raise FxqError(
                f"In {self.session.title} the model would be {comparison.sqnr:.1f} dB from float and "
                f"{comparison.agreement:.1f} dB from the simulation, which is {comparison.predicted:.1f} dB from "
                "float. Nothing was written. To keep the result anyway, pass check=False."
            )
        return None

    def diagnose(self, comparison: Comparison) -> tuple[str | None, str | None]:
        exact_db = self.session.exact_db
        return "logits" if comparison.is_worse(exact_db) else comparison.differing_output(exact_db), None

    def _logits(self, session: Any, arguments: Mapping[str, Tensor]) -> Tensor:
        return session([arguments["input_ids"]])[0]
