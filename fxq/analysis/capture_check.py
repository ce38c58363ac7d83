"""Comparing a captured graph with the user's own module. Every other figure takes the graph's word for the model."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fxq.capture.tracing import capture, unwrapped
from fxq.capture.trial import Trial, device_of
from fxq.errors import FxqError, warn
from fxq.execution.batches import Batch, samples_in
from fxq.execution.comparing import compare
from fxq.execution.executor import Executor, watching_randomness
from fxq.execution.figures import OutputError
from fxq.execution.sample import pieces
from fxq.ir.graph import Graph

AGAINST_THE_MODEL = "the captured graph, against the model"

# Folding and another order of summation cost far less than this. A model in 16 bits is itself off by more.
_SAME_DB, _SAME_IN_16_BITS_DB = 35.0, 15.0
_REPEATED_DB = 60.0


def check_capture(model: object, graph: Graph, sample: Sequence[Batch]) -> list[OutputError]:
    """Refuse a model that keeps state or changes when traced. Returns the error that rounding adds, if much."""
    if not isinstance(model, nn.Module) or isinstance(model, Graph):
        return []
    model, pair = unwrapped(model), next(pieces(graph, sample[0], 2))
    other = next(pieces(graph, sample[-1], 1))
    batches = [pair, other] if samples_in(other) == 1 or len(sample) > 1 else [pair]
    with watching_randomness(device_of(model)) as was_random:
        first, again, *rest = _results(model, graph, [pair, *batches])
        if was_random() or first is None:
            return []
    if again is None or compare(graph, lambda _: again, [pair], [first]).agreement < _REPEATED_DB:
        raise FxqError(
            f"{graph.name} gives another result when it is called again on the same input. It keeps state between "
            "calls, which a graph would forget. Pass such state in and out as tensors."
        )
    is_short = any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in model.parameters())
    least, executor = _SAME_IN_16_BITS_DB if is_short else _SAME_DB, Executor(graph)
    found = [_agreement(graph, executor, *each) for each in zip(batches, [first, *rest], strict=True)]
    if found[0] >= least > found[-1] and samples_in(other) < samples_in(pair):
        twice = next(pieces(graph, sample[-1], 2))
        if (both := _agreement(graph, executor, twice, _results(model, graph, [twice])[0])) >= least:
            _refuse_single_samples(graph)
            return []
        found.append(both)
    if (worst := min(found)) >= least:
        return []
    if not is_short and _differs_when_traced(model, graph, batches):
        raise FxqError(
            f"{graph.name} computes something else under torch.export than when it is called: the two agree to "
            f"{worst:.1f} dB. Make both paths agree, or use submodules=. If you want the exported path, pass the "
            "result of torch.export.export as the model."
        )
    graph._notes.append(note := f"The captured graph differs from the model: they agree to {worst:.1f} dB.")
    warn(f"{note} Its result is sensitive to the rounding of floats, or it takes another path under torch.export.")
    return [OutputError(AGAINST_THE_MODEL, worst)]


def _agreement(graph: Graph, executor: Executor, batch: Batch, result: list[Any] | None) -> float:
    """With the model's `result`, if it has one."""
    if result is None:
        return math.inf
    return compare(graph, lambda inputs: executor(Batch(tuple(inputs))), [batch], [result]).agreement


def _differs_when_traced(model: nn.Module, graph: Graph, batches: Sequence[Batch]) -> bool:
    """A fresh capture runs the model's very operators, with nothing folded, so rounding cannot tell the two apart."""
    for batch, result in zip(batches, _results(model, graph, batches), strict=True):
        arguments = graph._signature.arguments.build(iter(batch.inputs))
        fresh = capture(model, arguments, {described.name: [] for described in graph._signature.inputs}, {})
        if _agreement(graph, Executor(fresh.to(graph.device)), batch, result) < _SAME_DB:
            return True
    return False


def _results(model: nn.Module, graph: Graph, batches: Sequence[Batch]) -> list[list[Any] | None]:
    """Of calls in a row. None where a call fails."""
    signature, trial, results = graph._signature, Trial(model), list[list[Any] | None]()
    for batch in batches:
        args, kwargs = signature.parameters.unbind(signature.arguments.build(iter(batch.inputs)))
        try:
            leaves = signature.result.flatten(trial(*args, **kwargs), "")
        except torch.OutOfMemoryError:
            raise
        except Exception:  # the model may need a size that its graph does not
            results.append(None)
        else:
            results.append([leaf.to(graph.device, copy=True) if torch.is_tensor(leaf) else leaf for leaf in leaves])
    return results


def _refuse_single_samples(graph: Graph) -> None:
    signature = graph._signature
    batch = signature.inputs[0].axes[0]
    graph._signature = dataclasses.replace(signature, conditions=(*signature.conditions, f"{batch} >= 2"))
    graph._notes.append("The model takes another path for a single sample, so the graph needs two or more.")
