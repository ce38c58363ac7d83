"""The part of a graph's outputs that is kept to work out their figures. Whole logits run to gigabytes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxq.execution.batches import Batch, samples_in
from fxq.execution.meter import counted_outputs, sampling_step
from fxq.execution.selections import chosen_rows
from fxq.ir.graph import Graph
from fxq.ir.layers import layer_of
from fxq.ir.views import Operation, Variable

_MOST_KEPT, _MOST_FOR_A_BATCH = 1 << 23, 1 << 22  # values of one output
_MOST_FOR_A_SAMPLE = 1 << 12
_KEEP_ROWS = ("quantize", "to", "reshape", "flatten", "squeeze", "unsqueeze", "select", "slice")


class View(NamedTuple):
    """A row of channels for each of some positions, and how many positions of the data each stands for."""

    rows: Tensor
    weight: float


@dataclass(frozen=True)
class Excerpt:
    """Of one batch's outputs.

    Attributes:
        views: for each output, by the axis that holds channels.
        samples: for each output, a row of some values for each sample, if those can be told apart.
        loudness: the root mean square of each sample's first float input, if it has one.
    """

    views: list[dict[int, View]]
    samples: list[Tensor | None]
    loudness: Tensor


def excerpt(graph: Graph, outputs: Sequence[Any], batch: Batch, share: float) -> Excerpt:
    """`share` is this batch's, of all that is kept."""
    views, samples, most = [], [], min(_MOST_FOR_A_BATCH, int(share * _MOST_KEPT))
    for name, variable, values in counted_outputs(graph, outputs):
        at_output, chosen = batch.at(variable).to(values.device), chosen_rows(variable, values)
        if chosen is None:
            views.append(_views(values, at_output, classes(name, variable)[0], most))
            samples.append(_by_sample(values, at_output))
        else:
            views.append({-1: View(chosen, batch.weight)})
            samples.append(None)
    first = next((rows for tensor in batch.inputs if (rows := _by_sample(tensor, batch)) is not None), None)
    return Excerpt(views, samples, torch.ones(samples_in(batch)) if first is None else first.square().mean(1).sqrt())


def classes(name: str, variable: Variable) -> tuple[int | None, str]:
    """The axis along which an output may hold logits, and whether they are "surely", "possibly" or "probabilities"."""
    op: Operation | None = variable.producer
    rank = len(variable.shape)
    while op and op.type in _KEEP_ROWS and op.inputs[0].shape[-1:] == variable.shape[-1:]:
        op = op.inputs[0].producer
    if op and op.type in ("softmax", "log_softmax"):
        is_last = op["dim"] in (-1, len(op.output.shape) - 1)
        axis = -1 if is_last else 1 if op["dim"] % rank == 1 and op.output.shape == variable.shape else None
        return axis, "probabilities" if op.type == "softmax" else "surely"
    if "logit" in name.lower() and not name.startswith(("start_", "end_")):
        return 1 if rank > 3 else -1, "surely"
    return -1 if (layer := layer_of(op)) and layer.kind == "linear" else None, "possibly"


def _views(values: Tensor, batch: Batch, class_axis: int | None, most: int) -> dict[int, View]:
    values = torch.view_as_real(values).flatten(-2) if values.is_complex() and values.dim() else values.real
    if values.dim() < 2 or not values.numel():
        return {-1: _view(values.reshape(-1, 1), batch, most)}
    if batch.real is not None and values.shape == batch.real.shape:  # a value for each position
        return {-1: _view(values[batch.real].reshape(-1, 1), batch, most)}
    has_one_view = values.dim() < 3 or batch.real_rows(values) is not None or class_axis == -1
    return {axis: _view(batch.rows(values, axis), batch, most) for axis in ((-1,) if has_one_view else (-1, 1))}


def _view(rows: Tensor, batch: Batch, most: int) -> View:
    step = sampling_step(max(1, len(rows)), max(1, most // rows.shape[1]))
    return View(rows[::step].to("cpu", copy=True), batch.weight * step)


def _by_sample(values: Tensor, batch: Batch) -> Tensor | None:
    if not (values.is_floating_point() and values.numel() and values.shape[:1] == (samples_in(batch),)):
        return None
    rows = batch.to(values.device).without_padding(values).reshape(len(values), -1)
    return rows[:, :: sampling_step(rows.shape[1], _MOST_FOR_A_SAMPLE)].to("cpu", copy=True).double()
