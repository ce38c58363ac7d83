"""Padding and interpolation."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxq._support import internals
from fxq.ir.operators import type_name
from fxq.onnx.operators.building import as_tensor, is_static
from fxq.onnx.operators.table import again, corrects

_aten = torch.ops.aten
_NEAREST = [f"{kind}{axes}d.vec" for kind in ("upsample_nearest", "_upsample_nearest_exact") for axes in (1, 2, 3)]
_BLENDING = [f"upsample_{kind}.vec" for kind in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")]


@corrects("pad")
def _circular_pad(values: Tensor, amounts: Sequence[int], mode: str, _: float | None) -> Tensor | None:
    """Pad wraps only from opset 19, and never in OpenVINO."""
    if mode != "circular":
        return None
    for axis, before, after in zip(range(-1, -len(amounts), -1), amounts[::2], amounts[1::2], strict=False):
        if not is_static(before, after):
            length = values.shape[axis]
            values = values.index_select(axis, (torch.arange(before + length + after) - before) % length)
            continue
        if before < 0 or after < 0:
            values = _aten.slice(values, axis, max(-before, 0), after if after < 0 else None)
        head = [_aten.slice(values, axis, -before)] if before > 0 else []
        tail = [_aten.slice(values, axis, 0, after)] if after > 0 else []
        values = torch.cat([*head, values, *tail], axis) if head or tail else values
    return values


def _scaled(lengths: Sequence[int], factors: Sequence[float]) -> list[int]:
    return [torch.sym_int(length * factor) for length, factor in zip(lengths, factors, strict=True)]


@corrects(*_NEAREST, *_BLENDING, passes_operator=True)
def _whole_size(operator: Any, values: Tensor, _: Any, *settings: Any) -> Tensor | None:
    """ONNX keeps the factor in float32, where ten times 1.3 falls short of thirteen."""
    *modes, factors = settings
    if not factors or any(modes) or not is_static(*(lengths := values.shape[2:])):
        return None
    counts = _scaled(lengths, factors)
    if counts == _scaled(lengths, np.array(factors, np.float32).tolist()):
        return None
    for axis, factor in enumerate(factors):  # one at a time, since the others may need their factor
        along_axis = [factor if other == axis else 1.0 for other in range(len(factors))]
        sizes = _scaled(values.shape[2:], along_axis)
        is_short = sizes != _scaled(values.shape[2:], np.array(along_axis, np.float32).tolist())
        values = again(operator, values, sizes if is_short else None, *modes, None if is_short else along_axis)
    return values


def _picks_alike(length: Any, count: Any, factor: float | None, offset: float) -> bool:
    """Whether PyTorch, which multiplies by a step, picks the same elements as a runtime that divides by a scale."""
    if factor and not is_static(length):
        return factor.is_integer() or (1 / factor).is_integer()
    length, count = internals.example_of(length), internals.example_of(count)
    if length is None or count is None:
        return True
    centres = np.arange(count, dtype=np.float32) + np.float32(offset)
    scale = np.float32(factor) if factor else np.float32(count) / np.float32(length)
    step = np.float32(1 / factor) if factor else np.float32(length) / np.float32(count)
    return np.array_equal(np.floor(centres * step), np.floor(centres / scale))


@corrects(*_NEAREST, passes_operator=True)
def _nearest(operator: Any, values: Tensor, sizes: Any, factors: Sequence[float] | None) -> Tensor | None:
    lengths, offset = values.shape[2:], 0.5 if "exact" in type_name(operator) else 0.0
    counts = sizes or _scaled(lengths, factors or ())
    axes = list(itertools.zip_longest(lengths, counts, factors or ()))
    if all(_picks_alike(*axis, offset) for axis in axes):
        return None
    for axis, (length, count, factor) in enumerate(axes, 2):
        step = 1 / factor if factor else as_tensor(length, torch.float32) / as_tensor(count, torch.float32)
        positions = ((torch.arange(count).float() + offset) * step).long()
        values = values.index_select(axis, positions.minimum(as_tensor(length - 1, torch.int64)))
    return values


def _triangle(distances: Tensor) -> Tensor:
    return (1 - distances).relu()


def _cubic(distances: Tensor) -> Tensor:
    """Keys' kernel with a = -0.5."""
    near, far = (1.5 * distances - 2.5) * distances**2 + 1, (1 - distances) * (2 - distances).relu() ** 2 / 2
    return near.where(distances < 1, far)


@corrects("_upsample_bilinear2d_aa.vec _upsample_bicubic2d_aa.vec", passes_operator=True)
def _antialiased(operator: Any, values: Tensor, sizes: Any, aligned: bool, factors: Any) -> Tensor | None:
    """A matrix product for each axis, since OpenVINO ignores the attribute of Resize."""
    if not values.is_floating_point():  # bytes are resized in fixed point
        return None
    lengths, kernel = values.shape[2:], _cubic if "cubic" in type_name(operator) else _triangle
    matrices = []
    for length, count, factor in itertools.zip_longest(lengths, sizes or _scaled(lengths, factors), factors or ()):
        before, after = (as_tensor(size, torch.float32) for size in (length, count))
        if aligned:
            step = (before - 1).where(after > 1, 0.0) / (after - 1).clamp(min=1)
        else:
            step = as_tensor(1 / factor, torch.float32) if factor else before / after
        offsets = (torch.arange(count) + 0.5)[:, None] * step - (torch.arange(length) + 0.5)
        weights = kernel(offsets.abs() / step.clamp(min=1))
        matrices.append(weights / weights.sum(1, keepdim=True))
    return matrices[0] @ values @ matrices[1].T
