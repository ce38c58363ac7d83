"""Comparing a model that generates, in a runtime of its own, with the graph that takes whole sequences."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxq.execution.artifacts import Artifact
from fxq.execution.batches import Batch
from fxq.execution.comparing import Comparison
from fxq.execution.executor import Executor
from fxq.execution.probes import first_probes
from fxq.execution.sample import pieces, resized
from fxq.ir.graph import Graph

_CHECKED_TOKENS, _VERIFIED_TOKENS = 24, 128


class LogitsArtifact(Artifact):
    """Samples run one by one, without their padding. Only logits count."""

    most_samples = 8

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
            logits = self._logits(
                session, {name: one[:1].cpu() for name, one in zip(graph.inputs, inputs, strict=True)}
            )
            answered[_tokens(graph, Batch(tuple(inputs))).shape[1]] = logits.shape[1]
            return only(logits)

        def view(outputs: Sequence[Any]) -> list[Tensor | None]:
            logits = outputs[list(graph.outputs).index("logits")]
            return only(logits[:1, -answered[logits.shape[1]] :])

        actual = [self._guarded(run, "Export it again.")(batch.inputs) for batch in batches]
        expected = list(map(view, Executor(graph, quantized=True).run(batches)))
        return Comparison(graph, batches, expected, actual, view)

    def diagnose(self, comparison: Comparison) -> tuple[str | None, str | None]:
        return "logits" if comparison.is_worse(self.session.exact_db) else None, None

    def _logits(self, session: Any, arguments: Mapping[str, Tensor]) -> Tensor:
        """Those of one sample's last so many positions."""
        raise NotImplementedError

    def _on_probe(self) -> Comparison:
        return self.compare(self.fitted([next(first_probes(self.graph))], most_tokens=_CHECKED_TOKENS))


def _tokens(graph: Graph, batch: Batch) -> Tensor:
    named = dict(zip(graph.inputs, batch.inputs, strict=True))
    return named["decoder_input_ids" if "decoder_input_ids" in named else "input_ids"]


def _unpadded(graph: Graph, batch: Batch, most_tokens: int) -> Batch:
    """Of one sample, with its positions counted from 0. Padding that cannot be cut off counts as tokens."""
    described, named = graph._signature.inputs, dict(zip(graph.inputs, batch.inputs, strict=True))
    mask = named.get("attention_mask")
    inputs = []
    for spec, tensor in zip(described, batch.inputs, strict=True):
        is_masked = mask is not None and tensor.shape == mask.shape and not spec.name.startswith("decoder_")
        if is_masked and 1 in spec.axes and (real := mask.bool().any(0)).sum() > 1:  # type: ignore[union-attr]
            tensor = tensor[:, real]
        tensor = torch.ones_like(tensor).cumsum(-1) - 1 if spec.name == "position_ids" else tensor
        inputs.append(torch.ones_like(tensor) if spec.name.endswith("attention_mask") else tensor)
    prefix = "decoder_" if "decoder_input_ids" in named else ""
    # Tracing may not see that a mask is as long as its tokens, and give its axis another name.
    lengths = [spec.axes[1] for spec in described if spec.name.startswith(prefix) and 1 in spec.axes]
    length = min(most_tokens, _tokens(graph, Batch(tuple(inputs))).shape[1])
    return resized(graph, inputs, dict.fromkeys(lengths, length))
