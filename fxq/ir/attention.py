"""Attention in the form that runtimes fuse.

PyTorch's decomposition tests every weight, which is slow, and keeps OpenVINO from fusing it. The ONNX exporter's also
gives another result than PyTorch for a query that may attend to nothing.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_aten = torch.ops.aten


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    product: Callable[[Tensor, Tensor], Tensor] = torch.matmul,
) -> Tensor:
    """`scaled_dot_product_attention`, with its arguments. Nothing is dropped out, as in the exporter's translation."""
    if enable_gqa:
        key, value = (_repeated(heads, query.shape[-3]) for heads in (key, value))
    scores = product(query * (query.shape[-1] ** -0.5 if scale is None else scale), key.transpose(-2, -1))
    if is_causal:
        scores = scores + _additive(torch.arange(key.shape[-2]) <= torch.arange(query.shape[-2]).unsqueeze(1), query)
    if attn_mask is None:
        return product(scores.softmax(-1), value)
    # A row that is masked whole gives zeros. Finding it in the mask is cheap, and layers that share one share the work.
    mask = _additive(attn_mask, query)
    attends = mask.amax(-1, keepdim=True) > -math.inf
    weights = (scores + torch.where(attends, mask, torch.scalar_tensor(0, dtype=mask.dtype))).softmax(-1)
    return product(weights, value) * _aten._to_copy.default(attends, dtype=value.dtype)


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.is_floating_point():
        return mask
    allowed, barred = (torch.scalar_tensor(value, dtype=like.dtype) for value in (0, -math.inf))
    return torch.where(mask, allowed, barred)


def _repeated(heads: Tensor, count: int) -> Tensor:
    *outer, groups, length, width = heads.shape
    return (
        heads.unsqueeze(-3).expand(*outer, groups, count // groups, length, width).reshape(*outer, count, length, width)
    )
