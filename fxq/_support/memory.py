"""Keeping temporary results small, and giving memory back."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from types import EllipsisType

from torch import Tensor, nn

Rows = slice | EllipsisType | Tensor

_MOST_VALUES_AT_ONCE = 1 << 21
_FEWEST_WEIGHTS_THAT_COUNT = 1 << 23


def slices_at_once(tensor: Tensor, axis: int = 0, most: int | None = None) -> int:
    """How many along `axis` to work on together."""
    return max(1, (most or _MOST_VALUES_AT_ONCE) * tensor.shape[axis] // max(1, tensor.numel()))


def in_rows(tensor: Tensor, most: int | None = None) -> list[Rows]:
    """Indices that cover its first axis, each with about `most` values."""
    if tensor.numel() <= (most or _MOST_VALUES_AT_ONCE):
        return [...]
    step = slices_at_once(tensor, 0, most)
    return [slice(start, start + step) for start in range(0, len(tensor), step)]


def return_free_memory() -> None:
    """glibc keeps what is freed amid its heap: after a run, as much as the weights take."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def collect_garbage(beside: object) -> None:
    """If that model is not small. Graphs refer to themselves, so a dropped one holds its tensors until collected."""
    if _counts(beside):
        gc.collect()
        return_free_memory()


@contextmanager
def collecting_quickly(beside: object) -> Iterator[None]:
    """Collections inside skip all that exists already. Each would walk every imported library."""
    if not _counts(beside) or gc.get_freeze_count():
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        collect_garbage(beside)
        gc.unfreeze()


def _counts(model: object) -> bool:
    weights = model.parameters() if isinstance(model, nn.Module) else ()
    return sum(weight.numel() for weight in weights if not nn.parameter.is_lazy(weight)) >= _FEWEST_WEIGHTS_THAT_COUNT
