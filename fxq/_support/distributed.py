"""Merging what each rank measured. Outside `across_ranks`, or without a process group, a process stands alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fxq.errors import FxqError, first_line

T = TypeVar("T")

_is_merging = ContextVar("fxq_is_merging", default=False)


def has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


@contextmanager
def across_ranks(wanted: bool) -> Iterator[None]:
    token = _is_merging.set(wanted and has_peers())
    try:
        yield
    finally:
        _is_merging.reset(token)


def is_merging() -> bool:
    return _is_merging.get()


def reduced(tensor: Tensor, how: Literal["SUM", "MIN", "MAX"] = "SUM") -> Tensor:
    if not is_merging():
        return tensor
    # NCCL carries only what is on the GPU.
    device = torch.device("cuda") if dist.get_backend() == "nccl" and not tensor.is_cuda else tensor.device
    merged = tensor.to(device, copy=True, memory_format=torch.contiguous_format)
    dist.all_reduce(merged, getattr(dist.ReduceOp, how))
    return merged.to(tensor.device)


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor that FSDP2 has sharded, for which every rank must ask."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def gathered(item: T) -> list[T]:
    """Every rank's `item`, by rank. Tensors in it should be on the CPU."""
    if not is_merging():
        return [item]
    items = [item] * dist.get_world_size()
    dist.all_gather_object(items, item)
    return items


def concatenated(rows: Tensor) -> Tensor:
    """Every rank's rows, however many each has."""
    return torch.cat(gathered(rows.cpu())).to(rows.device) if is_merging() else rows


@contextmanager
def failing_together() -> Iterator[None]:
    """Raise on all ranks if the block, which must hold no collective, fails on one. The others would wait forever."""
    try:
        yield
    except Exception as error:
        gathered(str(error) if isinstance(error, FxqError) else first_line(error))
        raise
    for rank, message in enumerate(gathered("")):
        if message:
            raise FxqError(f"On rank {rank}: {message}")
