"""Finding out by trial which input masks padding, and whose.

A name does not tell whether a set value means real or padded, nor which of several sequences a mask goes with. But a
model shows it: what is written into a padded position reaches no other position.
"""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from fxq.errors import FxqError
from fxq.execution.batches import Batch, Padding
from fxq.execution.executor import Executor
from fxq.ir.graph import Graph
from fxq.numerics.quantizers import DynamicQuantizer

_TOLERANCE = 1e-4  # of an output's largest value; a finite mask constant lets a trace through
_MOSTLY_REAL = 0.85  # of the positions. Picking out more would cost what it saves


class _Reach(IntEnum):
    """Of a change at some positions of an input, in the outputs."""

    NOWHERE = 0
    THERE = 1
    ELSEWHERE = 2


def learn_padding(graph: Graph, batch: Batch) -> None:
    """Settle the graph's padding, if that is still open and `batch` has a mask with both values. It should be small."""
    if graph._padding is not None:
        return
    inputs = batch.to(graph.device).inputs
    masks = [index for index, name in enumerate(graph.inputs) if may_be_mask(name, inputs[index])]
    if telling := [index for index in masks if any(row.unique().tolist() == [0, 1] for row in inputs[index])]:
        before = Executor(graph)(Batch(tuple(inputs)))
        graph._padding = next(filter(None, (_tried(graph, inputs, before, mask, masks) for mask in telling)), False)
        if isinstance(padding := graph._padding, Padding) and graph.device.type == "cpu":
            graph._padding = dataclasses.replace(padding, is_idle=_is_idle(graph, Batch.of(graph, inputs), before))


def without_idle_padding(graph: Graph, batch: Batch) -> Batch:
    """One that spares the work on padding, as far as that changes nothing. A GPU would wait to find it."""
    padding, real = graph._padding, batch.real
    if real is None or not (real.is_cpu and real.numel()) or _ranges_see_padding(graph):
        return batch
    batch = _trimmed(graph, batch, padding.trimmable) if padding.trimmable else batch
    is_sparse = batch.real is not None and len(batch.real_positions) < _MOSTLY_REAL * batch.real.numel()
    return dataclasses.replace(batch, skips_padding=padding.is_idle and is_sparse)


def _trimmed(graph: Graph, batch: Batch, cut: Sequence[int]) -> Batch:
    """Without the padding that all its samples end in."""
    assert batch.real is not None
    length = _needed_length(batch.real)
    inputs = [tensor[:, :length].contiguous() if i in cut else tensor for i, tensor in enumerate(batch.inputs)]
    with suppress(FxqError):
        graph._signature.check(inputs)
        if all(batch.inputs[index].shape[:2] == batch.real.shape for index in cut):
            return batch.with_inputs(graph, inputs)
    return batch


def _ranges_see_padding(graph: Graph) -> bool:
    dynamic = (module for module in graph.modules() if isinstance(module, DynamicQuantizer))
    return any(quantizer.format.granularity in ("tensor", "sample") for quantizer in dynamic)


def may_be_mask(name: str, tensor: Tensor) -> bool:
    return tensor.dim() == 2 and (tensor.dtype == torch.bool or "mask" in name.lower() or "pad" in name.lower())


def _tried(
    graph: Graph, inputs: Sequence[Tensor], before: Sequence[object], mask: int, masks: Sequence[int]
) -> Padding | None:
    run, is_set = Executor(graph), inputs[mask] != 0

    def reach(index: int, positions: Tensor) -> _Reach:
        first = positions & (positions.cumsum(1) == 1) & is_set.any(1, True) & ~is_set.all(1, True)
        changed = _changed(inputs[index], first)
        try:
            after = run(Batch((*inputs[:index], changed, *inputs[index + 1 :])))
        except FxqError:
            return _Reach.ELSEWHERE
        return max(_reach(*pair, first) for pair in zip(before, after, strict=True))

    owners: dict[bool, list[int]] = {True: [], False: []}
    # What is the same throughout, such as one type for all tokens, goes with whatever it is added to.
    varied = [i for i, t in enumerate(inputs) if i not in masks and t.dim() > 1 and len(t.unique()) > 1]
    for index in (index for index in varied if inputs[index].shape[:2] == is_set.shape):
        if (if_set := reach(index, is_set)) != (if_clear := reach(index, ~is_set)):
            owners[if_clear < if_set].append(index)
    if bool(owners[True]) == bool(owners[False]):
        return None
    found = (*owners[True], *owners[False])
    padding = Padding(mask, bool(owners[True]), found, tuple(index for index in varied if index not in found))
    return dataclasses.replace(padding, trimmable=_trimmable(graph, padding, inputs, before))


def _trimmable(graph: Graph, padding: Padding, inputs: Sequence[Tensor], before: Sequence[object]) -> tuple[int, ...]:
    """None, unless these samples end in padding, and give the same without it."""
    real = (inputs[padding.mask] != 0) == padding.is_real_if_set
    alike = tuple(i for i, tensor in enumerate(inputs) if tensor.shape[:2] == real.shape and i not in padding.others)
    if (length := _needed_length(real)) >= real.shape[1]:
        return ()
    shorter = [tensor[:, :length] if index in alike else tensor for index, tensor in enumerate(inputs)]
    try:
        graph._signature.check(shorter)
        after = Executor(graph)(Batch(tuple(shorter)))
    except FxqError:
        return ()

    def is_same(whole: object, part: object) -> bool:
        if isinstance(whole, Tensor) and isinstance(part, Tensor) and whole.shape[:2] == real.shape != part.shape[:2]:
            whole, part = whole[real], part[real[:, :length]] if part.shape[:2] == (len(real), length) else part
        return _reach(whole, part, real) == _Reach.NOWHERE

    return alike if all(map(is_same, before, after)) else ()


def _is_idle(graph: Graph, batch: Batch, before: Sequence[Any]) -> bool:
    """Whether no output changes, as far as it is ever judged, if linear layers skip the padding."""
    assert batch.real is not None
    try:
        after = Executor(graph)(dataclasses.replace(batch, skips_padding=True))
    except FxqError:  # as for a bias that differs by position
        return False
    for variable, *pair in zip(graph.outputs.values(), before, after, strict=True):
        whole, skipping = map(batch.at(variable).without_padding, pair) if variable.is_tensor else pair
        if _reach(whole, skipping, batch.real) != _Reach.NOWHERE:
            return False
    return True


def _needed_length(real: Tensor) -> int:
    """Up to the last real position, and one more, so that masks still hold both values."""
    return int((real.any(0) * torch.arange(1, real.shape[1] + 1, device=real.device)).amax()) + 1


def _changed(tensor: Tensor, positions: Tensor) -> Tensor:
    """With other values there. Integers stay among those of the batch, since they may be indices."""
    if tensor.is_floating_point():
        ramp = torch.arange(1, tensor.numel() + 1, device=tensor.device).view(tensor.shape)
        others = (tensor + tensor.std() * ramp.sin()).to(tensor.dtype)
    else:
        others = tensor.amin().where(tensor == tensor.amax(), tensor.amax())
    return others.where(positions.view(*positions.shape, *[1] * (tensor.dim() - 2)), tensor)


def _reach(before: object, after: object, positions: Tensor) -> _Reach:
    if not (isinstance(before, Tensor) and isinstance(after, Tensor) and before.numel()):
        return _Reach.NOWHERE
    if before.shape != after.shape:
        return _Reach.ELSEWHERE
    before, after = (values.abs() if values.is_complex() else values.float() for values in (before, after))
    moved = ~after.isclose(before, 0, _TOLERANCE * float(before.nan_to_num(0, 0, 0).abs().amax()), equal_nan=True)
    if not moved.any():
        return _Reach.NOWHERE
    return _Reach.THERE if moved.shape[:2] == positions.shape and not moved[~positions].any() else _Reach.ELSEWHERE
