"""Comparing a folder, stepped through its cache, with the graph that takes whole sequences."""

import importlib.util
from collections.abc import Mapping

from torch import Tensor

from fxq.errors import FxqError
from fxq.execution.decoders import LogitsArtifact
from fxq.generative.stepping import Stepper


class SteppedFolder(LogitsArtifact):
    """The first half of each sample is the prompt, and the rest comes a token at a time."""

    session: Stepper

    def check(self) -> str | None:
        if importlib.util.find_spec("onnxruntime") is None:
            return "install the 'onnxruntime' extra for that"
        comparison = self._on_probe()
        if comparison.is_worse(self.session.exact_db):
            raise FxqError(
                f"Stepped through its cache, the model would be {comparison.sqnr:.1f} dB from float, where "
                f"{comparison.predicted:.1f} are simulated. Nothing was written. Try format='standard', or a scheme "
                "for weights alone. To keep the folder anyway, pass check=False."
            )
        return None

    def _logits(self, session: Stepper, arguments: Mapping[str, Tensor]) -> Tensor:
        return session.stepped(arguments)
