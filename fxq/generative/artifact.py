"""Comparing a folder, stepped through its cache, with the graph that takes whole sequences."""

import importlib.util
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxq.errors import FxqError
from fxq.execution.artifacts import Artifact
from fxq.execution.batches import Batch
from fxq.execution.comparing import Comparison, compare
from fxq.execution.probes import first_probes
from fxq.execution.sample import pieces, resized
from fxq.generative.stepping import Stepper, prompt_length
from fxq.ir.graph import Graph

_CHECKED_TOKENS, _VERIFIED_TOKENS = 24, 128


class SteppedFolder(Artifact):
    """The first half of each sample is the prompt, and the rest comes a token at a time. Only logits count."""

    session: Stepper
    most_samples = 8

    def check(self) -> str | None:
        if importlib.util.find_spec("onnxruntime") is None:
            return "install the 'onnxruntime' extra for that"
        comparison = self.compare(self.fitted([next(first_probes(self.graph))], _CHECKED_TOKENS))
        if comparison.is_worse(self.session.exact_db):
            raise FxqError(
                f"Stepped through its cache, the model would be {comparison.sqnr:.1f} dB from float, where "
                f"{comparison.predicted:.1f} are simulated. Nothing was written. Try format='standard', or a scheme "
                "for weights alone. To keep the folder anyway, pass check=False."
            )
        return None

    def fitted(self, batches: Sequence[Batch], most_tokens: int = _VERIFIED_TOKENS) -> Sequence[Batch]:
        return [_unpadded(self.graph, one, most_tokens) for batch in batches for one in pieces(self.graph, batch, 1)]

    def compare(self, batches: Sequence[Batch]) -> Comparison:
        graph, stepper = self.graph._fork(), self.session
        graph._counted_outputs = ("logits",)

        def only(logits: Tensor) -> list[Tensor | None]:
            """Less the mean of each row, which softmax ignores, and which would pass for signal."""
            logits = logits.float().cpu()
            centred = logits - logits.where(logits.isfinite(), torch.nan).nanmean(-1, keepdim=True)
            return [centred if name == "logits" else None for name in graph.outputs]

        def stepped(inputs: Sequence[Tensor]) -> Any:
            arguments = {name: tensor[:1].cpu() for name, tensor in zip(graph.inputs, inputs, strict=True)}
            return only(stepper.stepped(arguments))

        def after_prompt(outputs: Sequence[Any]) -> list[Tensor | None]:
            logits = outputs[list(graph.outputs).index("logits")]
            return only(logits[:1, prompt_length(logits.shape[1]) - 1 :])

        return compare(graph, self._guarded(stepped, "Export it again."), batches, view=after_prompt)

    def diagnose(self, comparison: Comparison) -> tuple[str | None, str | None]:
        return "logits" if comparison.is_worse(self.session.exact_db) else None, None


def _tokens(graph: Graph, batch: Batch) -> Tensor:
    named = dict(zip(graph.inputs, batch.inputs, strict=True))
    return named["decoder_input_ids" if "decoder_input_ids" in named else "input_ids"]


def _unpadded(graph: Graph, batch: Batch, most_tokens: int) -> Batch:
    """Of one sample. Padding that cannot be cut off counts as tokens."""
    described, named = graph._signature.inputs, dict(zip(graph.inputs, batch.inputs, strict=True))
    mask = named.get("attention_mask")
    inputs = []
    for spec, tensor in zip(described, batch.inputs, strict=True):
        is_masked = mask is not None and tensor.shape == mask.shape and not spec.name.startswith("decoder_")
        if is_masked and 1 in spec.axes and (real := mask.bool().any(0)).sum() > 1:  # type: ignore[union-attr]
            tensor = tensor[:, real]
        inputs.append(torch.ones_like(tensor) if spec.name.endswith("attention_mask") else tensor)
    prefix = "decoder_" if "decoder_input_ids" in named else ""
    # Tracing may not see that a mask is as long as its tokens, and give its axis another name.
    lengths = [spec.axes[1] for spec in described if spec.name.startswith(prefix) and 1 in spec.axes]
    length = min(most_tokens, _tokens(graph, Batch(tuple(inputs))).shape[1])
    return resized(graph, inputs, dict.fromkeys(lengths, length))
