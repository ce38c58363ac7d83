"""Comparing a checkpoint, in a runtime that takes tokens alone, with the graph that it came from."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxq.errors import FxqError
from fxq.execution.artifacts import Artifact
from fxq.execution.batches import Batch
from fxq.execution.comparing import Comparison
from fxq.execution.executor import Executor
from fxq.execution.probes import first_probes
from fxq.execution.sample import pieces, resized
from fxq.ir.graph import Graph

_CHECKED_TOKENS, _VERIFIED_TOKENS = 32, 128


class DecoderArtifact(Artifact):
    """Its session maps `[input_ids]`, of one row without padding, to `[logits]` of the last so many positions."""

    most_samples = 8

    def check(self) -> str | None:
        comparison = self.compare(self.fitted([next(first_probes(self.graph))], _CHECKED_TOKENS))
        if self.diagnose(comparison)[0]:
            raise FxqError(
                f"In {self.session.title} the model would be {comparison.sqnr:.1f} dB from float and "
                f"{comparison.agreement:.1f} dB from the simulation, which is {comparison.predicted:.1f} dB from "
                "float. Nothing was written. To keep the result anyway, pass check=False."
            )
        return None

    def fitted(self, batches: Sequence[Batch], most_tokens: int = _VERIFIED_TOKENS) -> Sequence[Batch]:
        return [_unpadded(self.graph, one, most_tokens) for batch in batches for one in pieces(self.graph, batch, 1)]

    def compare(self, batches: Sequence[Batch]) -> Comparison:
        graph, answered = self.graph._fork(), dict[int, int]()  # for each length, how many positions the runtime gives
        graph._counted_outputs, session = ("logits",), self.session

        def only(logits: Tensor) -> list[Tensor | None]:
            """Less the mean of each row, which softmax ignores, and which would pass for signal."""
            logits = logits.float().cpu()
            centred = logits - logits.where(logits.isfinite(), torch.nan).nanmean(-1, keepdim=True)
            return [centred if name == "logits" else None for name in graph.outputs]

        def run(inputs: Sequence[Tensor]) -> Any:
            tokens = inputs[list(graph.inputs).index("input_ids")][:1].cpu()
            [logits] = session([tokens])
            answered[tokens.shape[1]] = logits.shape[1]
            return only(logits)

        def view(outputs: Sequence[Any]) -> list[Tensor | None]:
            logits = outputs[list(graph.outputs).index("logits")]
            return only(logits[:1, -answered[logits.shape[1]] :])

        actual = [self._guarded(run, "Export it again.")(batch.inputs) for batch in batches]
        expected = list(map(view, Executor(graph, quantized=True).run(batches)))
        return Comparison(graph, batches, expected, actual, view)

    def diagnose(self, comparison: Comparison) -> tuple[str | None, str | None]:
        exact_db = self.session.exact_db
        return "logits" if comparison.is_worse(exact_db) else comparison.differing_output(exact_db), None


def _unpadded(graph: Graph, batch: Batch, most_tokens: int) -> Batch:
    """Of one sample, with its positions counted from 0. Padding that cannot be cut off counts as tokens."""
    named, specs = dict(zip(graph.inputs, batch.inputs, strict=True)), graph._signature.inputs
    lengths = [spec.axes[1] for spec in specs if 1 in spec.axes]
    if (mask := named.get("attention_mask")) is not None:
        if lengths and (real := mask[0].bool()).sum() > 1:
            named = {name: tensor[:, real] if tensor.shape == mask.shape else tensor for name, tensor in named.items()}
        named["attention_mask"] = torch.ones_like(named["attention_mask"])
    if (positions := named.get("position_ids")) is not None:
        named["position_ids"] = torch.ones_like(positions).cumsum(1) - 1
    return resized(graph, [*named.values()], dict.fromkeys(lengths, min(most_tokens, named["input_ids"].shape[1])))
