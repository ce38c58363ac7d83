"""What the corrections build with."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def node(type: str, inputs: Sequence[Any], like: Tensor, **attrs: Any) -> Tensor:
    """One ONNX node, whose result has the type and shape of `like`."""
    return torch.onnx.ops.symbolic(type, inputs, attrs, dtype=like.dtype, shape=like.shape)


def is_static(*sizes: int | torch.SymInt) -> bool:
    return all(isinstance(size, int) for size in sizes)


def as_tensor(value: Any, dtype: torch.dtype) -> Tensor:
    """A tensor, a number or a dynamic size, as a tensor of `dtype`."""
    return value.to(dtype) if isinstance(value, Tensor) else torch.scalar_tensor(value, dtype=dtype)


def promoted(left: Any, right: Any) -> tuple[Tensor, Tensor]:
    """Both in the type in which PyTorch would combine them."""
    dtype = torch.result_type(*(0 if isinstance(value, torch.SymInt) else value for value in (left, right)))
    return as_tensor(left, dtype), as_tensor(right, dtype)


def as_float(values: Tensor) -> Tensor:
    return values if values.is_floating_point() else values.float()


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """`vector`, shaped to broadcast along one axis of a tensor of `rank` axes."""
    return vector.reshape(-1, *[1] * (rank - 1 - axis % rank))


def per_axis(setting: Sequence[int], axes: int) -> list[int]:
    """A setting such as a stride, which may be given once for all axes."""
    return list(setting) * (axes // len(setting))
