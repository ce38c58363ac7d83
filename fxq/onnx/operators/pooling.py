"""Pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq._support.result_shapes import end_padding
from fxq.ir.operators import type_name
from fxq.onnx.operators.building import along, is_static, per_axis
from fxq.onnx.operators.table import corrects


@dataclass(frozen=True)
class _Window:
    """How a pool moves along one axis."""

    length: int
    span: int
    stride: int
    padding: int

    def end_padding(self, ceil_mode: bool) -> int:
        return end_padding(self.span, self.stride, self.padding) if ceil_mode else self.padding

    @property
    def may_start_in_padding(self) -> bool:
        """Whether `ceil_mode` adds a window that PyTorch drops, and that ONNX counts until opset 22."""
        if not is_static(self.length):
            return self.stride + self.padding > self.span
        last_start = -((self.span - self.length - 2 * self.padding) // self.stride) * self.stride
        return last_start >= self.length + self.padding

    @property
    def may_overhang(self) -> bool:
        """Whether the last window of `ceil_mode` reaches beyond the padding."""
        if not is_static(self.length):
            return self.stride > 1
        return (self.length + 2 * self.padding - self.span) % self.stride > 0


def _pooled_axes(operator: Any) -> int:
    return int(type_name(operator).partition("pool")[2][0])


def _windows(
    values: Tensor,
    axes: int,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Any = (1,),
) -> list[_Window]:
    settings = (per_axis(setting, axes) for setting in (kernel, stride or kernel, padding, dilation))
    rows = zip(values.shape[-axes:], *settings, strict=True)
    return [_Window(length, (taps - 1) * gap + 1, step, pad) for length, taps, step, pad, gap in rows]


def _padded(values: Tensor, windows: Sequence[_Window], ceil_mode: bool, filler: float = 0.0) -> Tensor:
    amounts = [amount for window in reversed(windows) for amount in (window.padding, window.end_padding(ceil_mode))]
    return F.pad(values, amounts, value=filler) if any(amounts) else values


@corrects("avg_pool1d avg_pool2d avg_pool3d", passes_operator=True)
def _average_pool(
    operator: Any,
    values: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None = None,
) -> Tensor | None:
    """ONNX has no divisor, and the exporter drops it. OpenVINO counts an overhang as padding."""
    windows = _windows(values, _pooled_axes(operator), kernel, stride, padding)
    is_padded = counts_padding and any(padding)
    is_ragged = any(window.may_start_in_padding or (is_padded and window.may_overhang) for window in windows)
    if divisor is None and not (ceil_mode and is_ragged):
        return None
    spans, strides = [window.span for window in windows], [window.stride for window in windows]
    means = operator(_padded(values, windows, ceil_mode), spans, strides)
    if divisor is not None:
        return means * (math.prod(spans) / divisor)
    for axis, window in enumerate(windows, -len(windows)):
        starts = torch.arange(means.shape[axis]) * window.stride - window.padding
        margin = window.padding if counts_padding else 0
        counts = (starts + window.span).minimum(torch.full([], window.length + margin)) - starts.clamp(min=-margin)
        means = means * along(window.span / counts.to(means.dtype), axis, means.dim())
    return means


@corrects("max_pool1d max_pool2d max_pool3d", passes_operator=True)
def _max_pool(
    operator: Any, values: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Tensor | None:
    windows = _windows(values, _pooled_axes(operator), kernel, stride, padding, dilation)
    if not (ceil_mode and any(window.may_start_in_padding for window in windows)):
        return None
    return operator(_padded(values, windows, True, -math.inf), kernel, stride, [0] * len(windows), dilation)


@corrects("max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices", passes_operator=True)
def _max_pool_with_indices(
    operator: Any, values: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> tuple[Tensor, Tensor] | None:
    windows = _windows(values, axes := _pooled_axes(operator), kernel, stride, padding, dilation)
    if not (ceil_mode and any(window.may_start_in_padding for window in windows)):
        return None
    largest, found = operator(_padded(values, windows, True, -math.inf), kernel, stride, [0] * axes, dilation)
    positions = torch.arange(math.prod(values.shape[-axes:])).reshape(values.shape[-axes:])
    return largest, _padded(positions, windows, True, 0).reshape(-1)[found]


@corrects("max_unpool2d max_unpool3d")
def _max_unpool(values: Tensor, positions: Tensor, sizes: Sequence[int], *_: Any) -> Tensor | None:
    if is_static(*values.shape[1:], *sizes):
        return None
    outer, first = values.shape[: -len(sizes)], -len(sizes)
    flat = torch.zeros(*outer, math.prod(sizes), dtype=values.dtype)
    return flat.scatter(-1, positions.flatten(first), values.flatten(first)).reshape(*outer, *sizes)


def _adaptive_windows(length: int, count: int) -> tuple[Tensor, Tensor]:
    """Positions by window and tap, where short windows repeat their last, and which of them are no repeats."""
    windows = torch.arange(count).unsqueeze(1)
    starts, ends = windows * length // count, ((windows + 1) * length + (count - 1)) // count
    positions = starts + torch.arange((length + count - 1) // count + 1)
    return positions.minimum(ends - 1), positions < ends


def _gathered(values: Tensor, axis: int, positions: Tensor) -> Tensor:
    """With the windows on `axis`, which counts from the end, and their taps on a new last axis."""
    return values.index_select(axis, positions.reshape(-1)).unflatten(axis, positions.shape).movedim(axis, -1)


def _divides_evenly(values: Tensor, counts: Sequence[int]) -> bool:
    lengths = values.shape[-len(counts) :]
    return is_static(*lengths, *counts) and all(size % count == 0 for size, count in zip(lengths, counts, strict=True))


def _is_global(counts: Sequence[int]) -> bool:
    return is_static(*counts) and set(counts) == {1}


@corrects("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_average_pool(values: Tensor, counts: Sequence[int]) -> Tensor | None:
    """The exporter keeps the windows of the example for inputs of every size."""
    if _is_global(counts) or (len(counts) < 3 and is_static(*values.shape[-len(counts) :], *counts)):
        return None
    for axis, count in enumerate(counts, -len(counts)):
        positions, counted = _adaptive_windows(values.shape[axis], count)
        shares = counted.to(values.dtype) / counted.to(values.dtype).sum(1, keepdim=True)
        shares = shares.reshape(count, *[1] * (-axis - 1), shares.shape[1])
        values = (_gathered(values, axis, positions) * shares).sum(-1)
    return values


@corrects("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(values: Tensor, counts: Sequence[int]) -> tuple[Tensor, Tensor] | None:
    if _divides_evenly(values, counts):
        return None
    lengths = values.shape[-len(counts) :]
    found = torch.arange(math.prod(lengths)).reshape(lengths).expand(values.shape)
    for axis in range(-1, -len(counts) - 1, -1):  # from the last, so that the first of equal elements wins
        positions, _ = _adaptive_windows(lengths[axis], counts[axis])
        values, taps = _gathered(values, axis, positions).max(-1)
        found = _gathered(found, axis, positions).gather(-1, taps.unsqueeze(-1)).squeeze(-1)
    return values, found
