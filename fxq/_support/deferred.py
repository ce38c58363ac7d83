"""Tensors that are read only when an operator needs them, so that a model may be larger than memory."""

import os
import tempfile
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fxq._support import internals
from fxq._support.internals import tree_map_only
from fxq._support.memory import Rows, in_rows, return_free_memory, slices_at_once

_aten = torch.ops.aten
# Those read last are kept, for the next batch or the next step on the same weight: one large one, or several small.
_MOST_BYTES_KEPT, _MOST_BYTES_TOGETHER = 256 << 20, 64 << 20
_kept: dict["_Source", Tensor] = {}


@dataclass(frozen=True, eq=False)
class _Source:
    read: Callable[[Rows], Tensor]
    reads_rows: bool  # without the work for all others


class Deferred(Tensor):
    """It has no memory of its own, and cannot be written to. A copy of it is just as deferred.

    A linear layer or a lookup reads a vast one, such as a vocabulary's, a few rows at a time.
    """

    _source: _Source

    @staticmethod
    def of(read: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "Deferred":
        return _deferred(_Source(lambda rows: read()[rows], reads_rows=False), shape, dtype, device)

    @staticmethod
    def of_rows(read: Callable[[Rows], Tensor], like: Tensor, dtype: torch.dtype | None = None) -> "Deferred":
        return _deferred(_Source(read, reads_rows=True), like.shape, dtype or like.dtype, like.device)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (F.linear, _aten.linear.default) and not kwargs and is_vast(args[1]):
            return _linear(*args)
        return internals.no_torch_function(function, types, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if operator in (_aten.detach.default, _aten.alias.default, _aten.clone.default, _aten._to_copy.default):
            dtype, device = kwargs.get("dtype") or first.dtype, kwargs.get("device") or first.device
            if dtype == first.dtype or (dtype == torch.float32 and first.dtype in (torch.float16, torch.bfloat16)):
                return _deferred(first._source, first.shape, dtype, device)
        if operator is _aten.embedding.default and is_vast(first):
            return _looked_up(*args)
        if isinstance(first, Deferred) and internals.schema_of(operator).is_mutable:
            raise RuntimeError("the weights of so large a model are not held, and cannot be changed in place")
        args, kwargs = tree_map_only(Deferred, Deferred.load, (args, kwargs))
        return operator(*args, **kwargs)

    def load(self) -> Tensor:
        tensor = _kept.pop(self._source, None)
        if tensor is None or (tensor.device, tensor.dtype) != (self.device, self.dtype):
            while _kept and sum(held.nbytes for held in _kept.values()) + self.nbytes > _MOST_BYTES_TOGETHER:
                del _kept[next(iter(_kept))]
            if len(in_rows(self)) > 1:  # it is large, and so was what the layer before has freed
                return_free_memory()
            tensor = joined_rows(self._read, self) if is_vast(self) else self._read(...)
        _kept.update({self._source: tensor} if self.nbytes <= _MOST_BYTES_KEPT else {})
        return tensor

    def _read(self, rows: Rows) -> Tensor:
        return self._source.read(rows.cpu() if isinstance(rows, Tensor) else rows).to(self.device).to(self.dtype)

    def __deepcopy__(self, memo: Any) -> Tensor:
        copied = self.detach()
        vars(copied).update(vars(self))
        return copied.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        values = self.load().detach()
        held = torch.nn.Parameter(values, self.requires_grad) if isinstance(self, torch.nn.Parameter) else values
        return held.__reduce_ex__(protocol)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Deferred({list(self.shape)}, {self.dtype})"


def _deferred(source: _Source, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Deferred:
    tensor = internals.without_storage(Deferred, shape, dtype, device)
    tensor._source = source
    return tensor


def loaded(tensor: Tensor) -> Tensor:
    return tensor.load() if isinstance(tensor, Deferred) else tensor


def has_deferred(module: torch.nn.Module) -> bool:
    return any(isinstance(parameter, Deferred) for parameter in module.parameters())


def is_vast(tensor: Tensor) -> bool:
    """Whether it is deferred, and better read a few rows at a time."""
    return isinstance(tensor, Deferred) and tensor._source.reads_rows and tensor.nbytes > _MOST_BYTES_KEPT


def row_reader(tensor: Tensor) -> Callable[[Rows], Tensor]:
    return tensor._read if is_vast(tensor) else loaded(tensor.detach()).__getitem__  # type: ignore[attr-defined]


def joined_rows(read: Callable[[Rows], Tensor], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """All that `read` gives, a few rows at a time."""
    if len(parts := in_rows(like)) == 1:
        return read(...).to(dtype or like.dtype)
    layout = torch.channels_last if like.dim() == 4 and not like.is_contiguous() else torch.contiguous_format
    result = torch.empty(like.shape, dtype=dtype or like.dtype, device=like.device, memory_format=layout)
    for rows in parts:
        result[rows] = read(rows)
    return result


def spilled(tensor: Tensor) -> Tensor:
    """Moved to a temporary file, which goes when the result does."""
    if isinstance(tensor, Deferred):
        return tensor
    descriptor, path = tempfile.mkstemp(prefix="fxq-", suffix=".npy")
    with os.fdopen(descriptor, "wb") as file:
        np.save(file, tensor.detach().cpu().numpy())

    def read(rows: Rows) -> Tensor:
        return torch.from_numpy(np.load(path, mmap_mode="c"))[rows].clone()

    weakref.finalize(read, Path(path).unlink, missing_ok=True)
    return Deferred.of_rows(read, tensor)


def transformed(tensor: Tensor, function: Callable[[Tensor], Tensor], axis: int = 0) -> Tensor:
    """`function` of `tensor`, which keeps the shape and treats the slices along `axis` alike.

    For a deferred one it runs at each reading.
    """
    dtype, device = tensor.dtype, tensor.device

    def of(values: Tensor) -> Tensor:
        result, size = torch.empty(values.shape, dtype=dtype, device=device), slices_at_once(values, axis)
        for part, into in zip(values.detach().split(size, axis), result.split(size, axis), strict=True):
            into.copy_(function(part.to(device).to(dtype)))
        return result

    if not isinstance(tensor, Deferred):
        return of(tensor)
    source = tensor._source
    if axis == 0 and source.reads_rows:
        return Deferred.of_rows(lambda rows: of(source.read(rows)), tensor)
    return Deferred.of(lambda: of(source.read(...)), tensor.shape, dtype, device)


class _Product(torch.autograd.Function):
    """With the transpose of a vast weight, which gets no gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Deferred) -> Tensor:
        ctx.weight, result = weight, values.new_empty(*values.shape[:-1], len(weight))
        for rows in in_rows(weight):
            result[..., rows] = F.linear(values, weight._read(rows))
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, None]:
        return sum(gradient[..., rows] @ ctx.weight._read(rows) for rows in in_rows(ctx.weight)), None


def _linear(values: Tensor, weight: Deferred, bias: Tensor | None = None) -> Tensor:
    product = _Product.apply(values, weight.detach())
    return product if bias is None else product.add_(bias)


def _looked_up(table: Deferred, indices: Tensor, *_: object) -> Tensor:
    used, places = indices.unique(return_inverse=True)
    return F.embedding(places, table._read(used))
