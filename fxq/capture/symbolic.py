"""Functions whose plain Python result a trace cannot know, in forms that give a symbol or a tensor."""

import functools
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxq._support.internals import GuardOnDataDependentSymNode
from fxq.capture.convert import is_user_file

Remedy = Callable[[], AbstractContextManager[object]]  # something to trace under


def remedy_for(error: BaseException) -> dict[object, Remedy]:
    """What may let a trace pass where it failed, if anything, by a key. Models that need none are spared them."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if is_user_file(frame.f_code.co_filename)]
    if frames and isinstance(error, GuardOnDataDependentSymNode) and "len" in frames[-1].f_code.co_names:
        return {id(namespace := frames[-1].f_globals): functools.partial(shadowing, namespace, "len", length)}
    if str(error).startswith(("aten.allclose", "aten.equal")):
        return {_ComparingAsTensors: _ComparingAsTensors}
    return {}


def length(sized: Any) -> Any:
    """Python makes an integer of what `__len__` returns, and a trace does not know how many rows are selected."""
    return sized.shape[0] if isinstance(sized, Tensor) and sized.dim() else len(sized)


def least(*numbers: Any) -> Any:
    return functools.reduce(torch.sym_min, numbers if len(numbers) > 1 else numbers[0])


@contextmanager
def shadowing(namespace: dict[str, Any], name: str, function: Any) -> Iterator[None]:
    """Replace a built-in function in one module, unless that has its own."""
    namespace.setdefault(name, function)
    try:
        yield
    finally:
        if namespace.get(name) is function:
            del namespace[name]


class _ComparingAsTensors(TorchFunctionMode):
    """So that `assert torch.allclose(a, b)` is a test of a tensor, like any other check."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.allclose, Tensor.allclose):
            return torch.isclose(*args, **kwargs or {}).all()
        if function in (torch.equal, Tensor.equal):
            return args[0].shape == args[1].shape and (args[0] == args[1]).all()
        return function(*args, **kwargs or {})
