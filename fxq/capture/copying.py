"""A copy of the user's model, for fxq to change."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fxq._support.internals import hooks_of


def copy_of(model: nn.Module, replacements: Mapping[int, Any] | None = None) -> nn.Module:
    """What cannot be copied, such as a lock or an open file, is shared. So is an object that a hook reports to."""
    shared = dict(replacements or {})
    for module in model.modules():
        # Weight norm leaves computed tensors on its modules, which deepcopy refuses.
        shared |= {id(t): t.detach().clone() for t in vars(module).values() if isinstance(t, Tensor) and not t.is_leaf}
        methods = (hook for hook in hooks_of(module) if inspect.ismethod(hook))
        shared |= {id(hook): hook for hook in methods if not isinstance(hook.__self__, nn.Module)}
    try:
        return copy.deepcopy(model, dict(shared))
    except (TypeError, RuntimeError):
        members = {id(value): value for value in (*model.modules(), *model.parameters(), *model.buffers())} | shared
        attributes = (value for module in model.modules() for value in vars(module).values())
        return copy.deepcopy(model, shared | {id(value): value for value in attributes if not _copies(value, members)})


def _copies(value: object, without: Mapping[int, Any]) -> bool:
    try:
        copy.deepcopy(value, dict(without))
    except (TypeError, RuntimeError):
        return False
    return True
