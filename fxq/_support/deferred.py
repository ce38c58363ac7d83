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
from torch import Tensor

from fxq._support import internals
from fxq._support.internals import tree_map_only
from fxq._support.memory import return_free_memory, slices_at_once

_aten = torch.ops.aten
# Those read last are kept, for the next batch or the next step on the same weight: one large one, or several small.
_MOST_BYTES_KEPT, _MOST_BYTES_TOGETHER = 256 << 20, 64 << 20
_kept: dict["_Source", Tensor] = {}


@dataclass(frozen=True, eq=False)
class _Source:
    read: Callable[[], Tensor]
    is_computed: bool = False  # so that what it gives belongs to the reader


class Deferred(Tensor):
    """It has no memory of its own, and cannot be written to. A copy of it is just as deferred."""

    _source: _Source
    __torch_function__ = internals.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def of(
        read: Callable[[], Tensor] | _Source, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> "Deferred":
        tensor = internals.without_storage(Deferred, shape, dtype, device)
        tensor._source = read if isinstance(read, _Source) else _Source(read)
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if operator in (_aten.detach.default, _aten.alias.default, _aten.clone.default, _aten._to_copy.default):
            dtype, device = kwargs.get("dtype") or first.dtype, kwargs.get("device") or first.device
            if dtype == first.dtype or (dtype == torch.float32 and first.dtype in (torch.float16, torch.bfloat16)):
                return Deferred.of(first._source, first.shape, dtype, device)
        if isinstance(first, Deferred) and internals.schema_of(operator).is_mutable:
            raise RuntimeError("the weights of so large a model are not held, and cannot be changed in place")
        args, kwargs = tree_map_only(Deferred, Deferred.load, (args, kwargs))
        return operator(*args, **kwargs)

    def load(self) -> Tensor:
        tensor = _kept.pop(self._source, None)
        if tensor is None or (tensor.device, tensor.dtype) != (self.device, self.dtype):
            tensor = self._read(copy=False)
        _kept.update({self._source: tensor} if self.nbytes <= _MOST_BYTES_KEPT else {})
        return tensor

    def scratch(self) -> Tensor:
        """Its values, to be overwritten."""
        return self.load().clone() if self.nbytes <= _MOST_BYTES_KEPT else self._read(copy=not self._source.is_computed)

    def _read(self, *, copy: bool) -> Tensor:
        while _kept and sum(tensor.nbytes for tensor in _kept.values()) + self.nbytes > _MOST_BYTES_TOGETHER:
            del _kept[next(iter(_kept))]
        if self.nbytes > _MOST_BYTES_KEPT:
            return_free_memory()
        return self._source.read().to(self.device).to(self.dtype, copy=copy)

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


def loaded(tensor: Tensor) -> Tensor:
    return tensor.load() if isinstance(tensor, Deferred) else tensor


def has_deferred(module: torch.nn.Module) -> bool:
    return any(isinstance(parameter, Deferred) for parameter in module.parameters())


def spilled(tensor: Tensor) -> Tensor:
    """Moved to a temporary file, which goes when the result does."""
    descriptor, path = tempfile.mkstemp(prefix="fxq-", suffix=".npy")
    with os.fdopen(descriptor, "wb") as file:
        np.save(file, tensor.detach().cpu().numpy())

    def read() -> Tensor:
        return torch.from_numpy(np.load(path))

    weakref.finalize(read, Path(path).unlink, missing_ok=True)
    return Deferred.of(read, tensor.shape, tensor.dtype, tensor.device)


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
    return Deferred.of(_Source(lambda: of(source.read()), is_computed=True), tensor.shape, dtype, device)
