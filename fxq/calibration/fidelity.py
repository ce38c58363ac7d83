"""How near a quantized graph comes to its float reference."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fxq._support.distributed import reduced
from fxq.calibration.feeds import Feed
from fxq.calibration.running import Runner, release_weights
from fxq.calibration.statistics import sampling_step
from fxq.ir.graph import Graph

_MOST_COMPARED = 1 << 20  # elements of one output; a language model's logits run to gigabytes


def decibels(share: float) -> float:
    """The SQNR at which noise has this share of the signal's power."""
    if math.isnan(share):
        return -math.inf
    return -10 * math.log10(share) if share else math.inf


def thinned(values: Tensor, feed: Feed, most: int = _MOST_COMPARED) -> Tensor:
    """The elements of `values` that are compared, padding apart."""
    flat = feed.to(values.device).without_padding(values).flatten()
    return flat[:: sampling_step(max(1, len(flat)), most)].to(torch.float64, copy=True)


def powers(reference: Tensor, actual: Tensor) -> Tensor:
    """The power of the signal and of the noise in thinned values, apart from where the reference is infinite."""
    if reference.shape != actual.shape:  # the size depends on data, as after a threshold
        return reference.new_zeros(2)
    return torch.stack([reference, reference - actual]).where(reference.isfinite(), 0).square().sum(1)


class Judge:
    """Holds the float outputs for some feeds, and measures quantized graphs against them.

    `witness` names an operation whose output is measured too.
    """

    def __init__(self, graph: Graph, feeds: Sequence[Feed], witness: str | None = None) -> None:
        self._feeds, self._witness = feeds, witness
        self._references = list(self._observe(graph, quantized=False))

    def sqnr(self, graph: Graph) -> float:
        return self.measure(graph)[0]

    def measure(self, graph: Graph) -> tuple[float, float]:
        """The SQNR of the outputs, and that of the witness or else the same again."""
        pairs = zip(self._references, self._observe(graph, quantized=True), strict=True)
        each = [torch.stack([powers(*pair) for pair in zip(*feed, strict=True)]) for feed in pairs]
        release_weights(graph)
        totals = reduced(torch.stack(each).sum(0)).tolist()
        if self._witness is None:
            return decibels(noise_share(totals)), decibels(noise_share(totals))
        return decibels(noise_share(totals[1:])), decibels(noise_share(totals[:1]))

    def _observe(self, graph: Graph, *, quantized: bool) -> Iterator[list[Tensor]]:
        seen: list[Tensor] = []
        watched = [graph.operations[self._witness]] if self._witness else []
        run = Runner(graph, dict.fromkeys(watched, lambda *both: seen.append(thinned(*both))), quantized=quantized)
        for feed in self._feeds:
            outputs = compared(run(feed), feed)
            yield [seen.pop(), *outputs] if watched else outputs


def noise_share(totals: Sequence[Sequence[float]]) -> float:
    """From the `powers` of each output. All count alike, so that large values in one cannot hide errors in another."""
    shares = [noise / signal for signal, noise in totals if signal]
    return sum(shares) / len(shares) if shares else 0.0


def compared(outputs: Sequence[Any], feed: Feed) -> list[Tensor]:
    tensors = [output for output in outputs if isinstance(output, Tensor)]
    return [thinned(tensor, feed) for tensor in [t for t in tensors if t.is_floating_point()] or tensors]
