"""How near a quantized graph comes to its float reference."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxq.calibration.feeds import Feed
from fxq.calibration.running import Runner, release_weights
from fxq.calibration.statistics import sampling_step
from fxq.ir.graph import Graph

_MOST_COMPARED = 1 << 20  # elements of one output; a language model's logits run to gigabytes


def decibels(noise_share: float) -> float:
    """The SQNR at which noise has this share of the signal's power."""
    if math.isnan(noise_share):
        return -math.inf
    return -10 * math.log10(noise_share) if noise_share else math.inf


def thinned(values: Tensor, feed: Feed) -> Tensor:
    """The elements of `values` that are compared, padding apart."""
    flat = feed.to(values.device).without_padding(values).flatten()
    return flat[:: sampling_step(max(1, len(flat)), _MOST_COMPARED)].to(torch.float64, copy=True)


def powers(reference: Tensor, actual: Tensor) -> Tensor:
    """The power of the signal and of the noise in thinned values, apart from where the reference is infinite."""
    if reference.shape != actual.shape:  # the size depends on data, as after a threshold
        return reference.new_zeros(2)
    return torch.stack([reference, reference - actual]).where(reference.isfinite(), 0).square().sum(1)


class Judge:
    """Holds the float outputs for some feeds, and measures quantized graphs against them."""

    def __init__(self, graph: Graph, feeds: Sequence[Feed]) -> None:
        run = Runner(graph)
        self._references = [(feed, _compared(run(feed), feed)) for feed in feeds]

    def sqnr(self, graph: Graph) -> float:
        """In dB. Each output counts alike, so that large values in one cannot hide the errors of another."""
        run = Runner(graph, quantized=True)
        each = [
            torch.stack([powers(*pair) for pair in zip(references, _compared(run(feed), feed), strict=True)])
            for feed, references in self._references
        ]
        release_weights(graph)
        shares = [noise / signal for signal, noise in torch.stack(each).sum(0).tolist() if signal]
        return decibels(sum(shares) / len(shares)) if shares else math.inf


def _compared(outputs: Sequence[Any], feed: Feed) -> list[Tensor]:
    tensors = [output for output in outputs if isinstance(output, Tensor)]
    return [thinned(tensor, feed) for tensor in [t for t in tensors if t.is_floating_point()] or tensors]
