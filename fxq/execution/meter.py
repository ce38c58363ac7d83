"""The one accumulator of error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxq._support.distributed import reduced
from fxq.execution.batches import Batch, samples_in
from fxq.execution.selections import chosen_rows, matched
from fxq.ir.graph import Graph
from fxq.ir.views import Variable

_MOST_FOR_A_SAMPLE = 1 << 17  # elements of one output; a language model's logits run to gigabytes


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
        self._chosen_rows = torch.zeros(2)  # all, and those without a match

    def add(self, references: Sequence[Tensor], actuals: Sequence[Tensor], *, weight: float = 1.0) -> None:
        """Both are `compared` or `thinned`."""
        references, actuals, *rows = matched(references, actuals)
        powers = (
            _powers(*(side.flatten().double() for side in pair)) for pair in zip(references, actuals, strict=True)
        )
        self._batches.append(weight * torch.stack(list(powers)))
        self._chosen_rows += weight * torch.tensor(rows)

    def error(self, *, of_all_ranks: bool = False) -> Error:
        totals, chosen = torch.stack(self._batches).sum(0), self._chosen_rows
        totals, (rows, lost) = (reduced(totals), reduced(chosen)) if of_all_ranks else (totals, chosen)
        signal, noise, power, count = totals.sum(0).tolist()
        shares = (totals[:, 1] / totals[:, 0])[totals[:, 0] != 0].tolist()
        cosine = (signal + power - noise) / 2 / math.sqrt(signal * power) if signal * power else float(signal == power)
        share = sum(shares) / len(shares) if shares else float(bool(power))
        return Error(decibels(share + float(lost / rows.clamp(min=1)) ** 2), min(cosine, 1.0), noise / max(count, 1))


def decibels(share: float) -> float:
    """The SQNR at which noise has this share of the signal's power."""
    if math.isnan(share):
        return -math.inf
    return -10 * math.log10(share) if share else math.inf


def counted_outputs(graph: Graph, outputs: Sequence[Any]) -> list[tuple[str, Variable, Any]]:
    """Those that the user named; or else the float ones or, if there are none, all tensors. Each with its value."""
    entries = zip(graph.outputs, graph.outputs.values(), outputs, strict=True)
    tensors = [entry for entry in entries if entry[1].is_tensor]
    named = [entry for entry in tensors if entry[0] in graph._counted_outputs]
    floats = [entry for entry in tensors if entry[1].dtype.is_floating_point or entry[1].dtype.is_complex]
    return named or floats or tensors


def compared(graph: Graph, outputs: Sequence[Any], batch: Batch) -> list[Tensor]:
    return [comparable(variable, values, batch) for _, variable, values in counted_outputs(graph, outputs)]


def comparable(variable: Variable, values: Tensor, batch: Batch) -> Tensor:
    """What an `ErrorMeter` takes of one output."""
    return thinned(values, batch.at(variable)) if (rows := chosen_rows(variable, values)) is None else rows


def sqnr_between(graph: Graph, wanted: Sequence[Any], actual: Sequence[Any], batch: Batch) -> float:
    """Of two results for one batch."""
    meter = ErrorMeter()
    meter.add(compared(graph, wanted, batch), compared(graph, actual, batch))
    return meter.error().sqnr


def thinned(values: Tensor, batch: Batch, most: int | None = None) -> Tensor:
    """The elements of `values` that are compared, padding apart. They go to the CPU, as not every GPU has float64."""
    flat = batch.to(values.device).without_padding(values).flatten()
    flat = torch.view_as_real(flat).flatten() if flat.is_complex() else flat
    most = most or _MOST_FOR_A_SAMPLE * samples_in(batch)
    return flat[:: sampling_step(max(1, len(flat)), most)].cpu().to(torch.float64, copy=True)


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
    signal, found = reference.where(is_finite, 0), actual.where(is_finite, 0)
    return torch.stack([*(values @ values for values in (signal, signal - found, found)), is_finite.sum().double()])
