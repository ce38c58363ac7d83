"""How near a quantized graph comes to its float reference."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxq._support.distributed import reduced
from fxq.execution.executor import Executor
from fxq.execution.feeds import Feed
from fxq.ir.graph import Graph

_MOST_COMPARED = 1 << 20  # elements of one output; a language model's logits run to gigabytes


@dataclass(frozen=True)
class Error:
    """How far quantized values lie from float ones. `sqnr` is in dB, and infinite where they are equal."""

    sqnr: float
    cosine: float
    mse: float


class ErrorMeter:
    """Sums the error of several tensors over batches. All count alike, so that a large one cannot hide the others."""

    def __init__(self) -> None:
        self._batches: list[Tensor] = []

    def add(self, references: Sequence[Tensor], actuals: Sequence[Tensor]) -> None:
        """Both are `thinned`."""
        self._batches.append(torch.stack([_powers(*pair) for pair in zip(references, actuals, strict=True)]))

    def error(self, *, of_all_ranks: bool = False) -> Error:
        totals = torch.stack(self._batches).sum(0)
        totals = reduced(totals) if of_all_ranks else totals
        signal, noise, power, count = totals.sum(0).tolist()
        shares = [own_noise / own_signal for own_signal, own_noise, *_ in totals.tolist() if own_signal]
        cosine = (signal + power - noise) / 2 / math.sqrt(signal * power) if signal * power else float(signal == power)
        share = sum(shares) / len(shares) if shares else float(bool(power))
        return Error(decibels(share), min(cosine, 1.0), noise / max(count, 1))


class Reference:
    """Holds the float outputs for some feeds, and measures quantized graphs against them.

    `probe` names an operation whose output is measured too.
    """

    def __init__(self, graph: Graph, feeds: Sequence[Feed], probe: str | None = None) -> None:
        self._graph, self._feeds, self._probe = graph, feeds, probe
        self._wanted = list(self._observe(graph, quantized=False))

    def measure(self, graph: Graph) -> tuple[float, float]:
        """The SQNR of the outputs, and that of the probe or else the same again."""
        outputs, probed = ErrorMeter(), ErrorMeter()
        for wanted, actual in zip(self._wanted, self._observe(graph, quantized=True), strict=True):
            outputs.add(wanted[0], actual[0])
            if self._probe:
                probed.add(wanted[1], actual[1])
        sqnr = outputs.error(of_all_ranks=True).sqnr
        return sqnr, probed.error(of_all_ranks=True).sqnr if self._probe else sqnr

    def error(self, outputs: Iterable[Sequence[Any]]) -> Error:
        """Of what some other run gave for each feed."""
        meter = ErrorMeter()
        for (wanted, _), actual, feed in zip(self._wanted, outputs, self._feeds, strict=True):
            meter.add(wanted, compared(self._graph, actual, feed))
        return meter.error(of_all_ranks=True)

    def _observe(self, graph: Graph, *, quantized: bool) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        seen: list[Tensor] = []
        probed = [graph.operations[self._probe].output] if self._probe else []
        observers = dict.fromkeys(probed, lambda values, feed: seen.append(thinned(values, feed)))
        runs = Executor(graph, quantized=quantized).run(self._feeds, observers)
        for outputs, feed in zip(runs, self._feeds, strict=True):
            yield compared(graph, outputs, feed), seen[:]
            seen.clear()


def decibels(share: float) -> float:
    """The SQNR at which noise has this share of the signal's power."""
    if math.isnan(share):
        return -math.inf
    return -10 * math.log10(share) if share else math.inf


def compared(graph: Graph, outputs: Sequence[Any], feed: Feed) -> list[Tensor]:
    """The float outputs or, if there are none, all tensors; each thinned."""
    pairs = [(v, own) for v, own in zip(graph.outputs.values(), outputs, strict=True) if v.is_tensor]
    floats = [(variable, own) for variable, own in pairs if variable.dtype.is_floating_point]
    return [thinned(own.to(graph.device), feed.at(variable)) for variable, own in floats or pairs]


def thinned(values: Tensor, feed: Feed, most: int = _MOST_COMPARED) -> Tensor:
    """The elements of `values` that are compared, padding apart."""
    flat = feed.to(values.device).without_padding(values).flatten()
    return flat[:: sampling_step(max(1, len(flat)), most)].to(torch.float64, copy=True)


def sampling_step(count: int, most: int) -> int:
    """A stride that picks at most `most` of `count` elements, and shares no factor with any axis of the tensor."""
    step = math.ceil(count / most)
    while math.gcd(step, count) > 1:
        step += 1
    return step


def _powers(reference: Tensor, actual: Tensor) -> Tensor:
    """Of the signal, the noise and `actual`, and the number of values; apart from where the reference is infinite."""
    if reference.shape != actual.shape:  # the size depends on data, as after a threshold: all is noise
        reference, actual = torch.cat([reference, torch.zeros_like(actual)]), torch.cat([reference * 0, actual])
    is_finite = reference.isfinite()
    signal, own = reference.where(is_finite, 0), actual.where(is_finite, 0)
    return torch.stack([*(values @ values for values in (signal, signal - own, own)), is_finite.sum().double()])
