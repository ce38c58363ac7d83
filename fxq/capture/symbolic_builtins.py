"""Python's own functions that would fix a size, in forms that keep it dynamic. They shadow those in single modules."""

import functools
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fxq._support.internals import GuardOnDataDependentSymNode
from fxq.capture.convert import is_user_file


def length(sized: Any) -> Any:
    """Python makes an integer of what `__len__` returns, and a trace does not know how many rows are selected."""
    return sized.shape[0] if isinstance(sized, Tensor) and sized.dim() else len(sized)


def least(*numbers: Any) -> Any:
    return functools.reduce(torch.sym_min, numbers if len(numbers) > 1 else numbers[0])


@contextmanager
def shadowing(namespace: dict[str, Any], name: str, function: Any) -> Iterator[None]:
    """Unless the module has a function of that name itself."""
    namespace.setdefault(name, function)
    try:
        yield
    finally:
        if namespace.get(name) is function:
            del namespace[name]


def namespace_that_needs_length(error: BaseException) -> dict[str, Any] | None:
    """That of the function in which a trace failed on a size that depends on data, if it calls Python's `len`."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if is_user_file(frame.f_code.co_filename)]
    if isinstance(error, GuardOnDataDependentSymNode) and frames and "len" in frames[-1].f_code.co_names:
        return frames[-1].f_globals
    return None
