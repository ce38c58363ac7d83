"""Comparing a folder, stepped through its cache, with the graph that takes whole sequences."""

import itertools
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fxq.errors import FxqError, first_line
from fxq.execution.executor import Executor, release_weights
from fxq.execution.feeds import Feed
from fxq.execution.figures import OutputError, logit_error
from fxq.execution.sample import pieces, resized
from fxq.generative.stepping import Stepper
from fxq.ir.graph import Graph

_LARGEST_GAP_DB, _SAME_DB = 3.0, 45.0


@dataclass(frozen=True)
class Stepped:
    """Of the logits: the folder's and the simulation's against float, and the folder's against the simulation's."""

    error: OutputError
    simulated_sqnr: float
    agreement: float
    tokens_per_second: float | None

    @property
    def is_wrong(self) -> bool:
        return not self.error.sqnr >= min(self.simulated_sqnr - _LARGEST_GAP_DB, _SAME_DB)

    def __str__(self) -> str:
        speed = f"; {self.tokens_per_second:.0f} tokens a second" if self.tokens_per_second else ""
        return f"Stepped through its cache in ONNX Runtime: {self.error}{speed}"


def step_through(folder: Path, graph: Graph, feeds: Sequence[Feed], most_tokens: int = 128) -> Stepped:
    """The first half of each sample is the prompt, and the rest comes a token at a time."""
    samples = [_unpadded(graph, one, most_tokens) for feed in feeds for one in pieces(graph, feed, 1)]
    prompts = [max(1, _tokens(graph, feed).shape[1] // 2) for feed in samples]
    index, found = list(graph.outputs).index("logits"), []
    for executor in (Executor(graph), Executor(graph, quantized=True)):
        pairs = zip(samples, prompts, strict=True)
        found.append(
            torch.cat([executor(feed)[index][0, prompt - 1 :].float().cpu().clone() for feed, prompt in pairs])
        )
        release_weights(executor.steps)
    wanted, simulated = found
    rows, times = [], []
    try:
        stepper = Stepper(folder)
        for feed, prompt in zip(samples, prompts, strict=True):
            stamps = []
            for logits in stepper.logits(
                {name: tensor[:1].cpu() for name, tensor in zip(graph.inputs, feed.inputs, strict=True)}, prompt
            ):
                rows.append(logits)
                stamps.append(time.perf_counter())
            times += [later - earlier for earlier, later in itertools.pairwise(stamps)]
        actual = torch.stack(rows).view_as(wanted)
    except Exception as error:  # a runtime's errors share no base class
        raise FxqError(f"ONNX Runtime cannot step through the folder: {first_line(error)}. Export it again.") from error
    predicted, agreement = (logit_error("logits", *pair).sqnr for pair in ((wanted, simulated), (simulated, actual)))
    return Stepped(
        logit_error("logits", wanted, actual), predicted, agreement, 1 / statistics.median(times) if times else None
    )


def _tokens(graph: Graph, feed: Feed) -> Tensor:
    named = dict(zip(graph.inputs, feed.inputs, strict=True))
    return named["decoder_input_ids" if "decoder_input_ids" in named else "input_ids"]


def _unpadded(graph: Graph, feed: Feed, most_tokens: int) -> Feed:
    """Of one sample. Padding that cannot be cut off counts as tokens."""
    described, named = graph._signature.inputs, dict(zip(graph.inputs, feed.inputs, strict=True))
    mask = named.get("attention_mask")
    inputs = []
    for own, tensor in zip(described, feed.inputs, strict=True):
        is_masked = mask is not None and tensor.shape == mask.shape and not own.name.startswith("decoder_")
        if is_masked and 1 in own.axes and (real := mask.bool().any(0)).sum() > 1:  # type: ignore[union-attr]
            tensor = tensor[:, real]
        inputs.append(torch.ones_like(tensor) if own.name.endswith("attention_mask") else tensor)
    prefix = "decoder_" if "decoder_input_ids" in named else ""
    # Tracing may not see that a mask is as long as its tokens, and give its axis another name.
    lengths = [own.axes[1] for own in described if own.name.startswith(prefix) and 1 in own.axes]
    length = min(most_tokens, _tokens(graph, Feed(tuple(inputs))).shape[1])
    return resized(graph, inputs, dict.fromkeys(lengths, length))
