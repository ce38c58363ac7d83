"""A copy of the user's model that shares its tensors. Capture changes the copy, while other threads use the model."""

import copy
import functools
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fxq._support import internals

_CONTAINERS = (dict, OrderedDict, defaultdict, list, deque, set)


def shallow_copy(model: nn.Module, tensors: Mapping[int, Tensor] | None = None) -> nn.Module:
    """New modules, with their own attributes, hooks and caches. `tensors` replace those of the model, by their id."""
    return _Copier(model, tensors or {}).copies[id(model)]


def copy_in_mode(model: nn.Module, tensors: Mapping[int, Tensor], *, training: bool = False) -> nn.Module:
    """A shallow copy in train or eval mode. Norms that have running statistics always use them."""
    # A module's own `train` may write to its weights, as some adapters do to merge.
    switching = [m for m in model.modules() if type(m).train is not nn.Module.train and m.training != training]
    written = (tensor for tensor in tensors_held_by(*switching) if id(tensor) not in tensors)
    copied = shallow_copy(model, {**clones_of(written), **tensors})
    with suppress(NotImplementedError):  # an exported module's mode is fixed
        copied.train(training)
    for module in copied.modules():
        if isinstance(module, internals.NormWithStatistics):
            module.training = False
    return copied


def tensors_held_by(*models: nn.Module) -> list[Tensor]:
    """Parameters, buffers and plain attributes, each once."""
    held = (
        value
        for model in models
        for module in model.modules()
        for value in (*module.parameters(False), *module.buffers(False), *vars(module).values())
    )
    return list({id(value): value for value in held if isinstance(value, Tensor)}.values())


def clones_of(tensors: Iterable[Tensor]) -> dict[int, Tensor]:
    return {id(t): copy.deepcopy(t) if isinstance(t, nn.Parameter) else t.detach().clone() for t in tensors}


class _Copier:
    """Copies the modules and their containers, and then points all that referred to those at the copies."""

    def __init__(self, model: nn.Module, tensors: Mapping[int, Tensor]) -> None:
        self.copies: dict[int, Any] = dict(tensors)
        self._containers: list[Any] = []
        for module in model.modules():
            if isinstance(module, torch.jit.ScriptModule):  # its state is not in Python
                self.copies[id(module)] = copy.deepcopy(module)
                continue
            # Not `copy.copy`, which parametrized modules refuse and graph modules answer with a new graph.
            copied = self.copies[id(module)] = object.__new__(type(module))
            vars(copied).update(vars(module))
            internals.run_uncompiled(copied)
            self._adopt(vars(copied))
        for container in self._containers:
            for key, item in _items(container):
                if (rebound := self._rebound(item)) is not item:
                    container[key] = rebound

    def _adopt(self, container: Any) -> None:
        self._containers.append(container)
        for _, item in _items(container):
            if type(item) in _CONTAINERS and id(item) not in self.copies:
                self.copies[id(item)] = item.copy()
                self._adopt(self.copies[id(item)])

    def _rebound(self, value: Any) -> Any:
        """`value` itself, unless it leads to something that was copied."""
        if id(value) not in self.copies and (parts := self._parts(value)):
            self.copies[id(value)] = value  # for those that lead back to themselves
            rebound = [self._rebound(part) for part in parts]
            if any(new is not old for new, old in zip(rebound, parts, strict=True)):
                self.copies[id(value)] = _with_parts(value, rebound)
        return self.copies.get(id(value), value)

    def _parts(self, value: Any) -> list[Any]:
        """What a value refers to, if `_with_parts` can build it again."""
        match value:
            case tuple() | list() | dict() if type(value) in (tuple, list, dict):
                return [item for _, item in _items(value)]
            case MethodType() | BuiltinMethodType():
                return [value.__self__]
            case functools.partial():
                return [value.func, value.args, value.keywords]
            case FunctionType():
                return [value.__defaults__, *(value.__closure__ or ())]
            case CellType() if value != CellType():  # a function in a closure is a callback, and no part of the model
                return [] if isinstance(value.cell_contents, FunctionType) else [value.cell_contents]
            case weakref.ref() if type(value) is weakref.ref:
                return [value()]
        # Of other objects, only a helper that fills one of the model's containers, as for its hooks.
        attributes = {} if isinstance(value, type | ModuleType | nn.Module) else getattr(value, "__dict__", {})
        is_helper = any(type(item) in _CONTAINERS and id(item) in self.copies for item in attributes.values())
        return [attributes] if is_helper else []


def _items(container: Any) -> list[tuple[Any, Any]]:
    if isinstance(container, set):
        return []
    return list(container.items() if isinstance(container, dict) else enumerate(container))


def _with_parts(value: Any, parts: list[Any]) -> Any:
    match value:
        case tuple() | list() | dict() if type(value) in (tuple, list, dict):
            return type(value)(zip(value, parts, strict=True) if isinstance(value, dict) else parts)
        case MethodType():
            return MethodType(value.__func__, parts[0])
        case BuiltinMethodType():
            return getattr(parts[0], value.__name__)
        case CellType() | weakref.ref():
            return type(value)(parts[0])
        case functools.partial():
            built: Any = functools.partial(parts[0], *parts[1], **parts[2])
        case FunctionType():
            built = FunctionType(value.__code__, value.__globals__, value.__name__, parts[0], tuple(parts[1:]))
            built.__kwdefaults__, built.__annotations__ = value.__kwdefaults__, value.__annotations__
        case _:
            vars(built := copy.copy(value)).update(parts[0])
            return built
    vars(built).update(vars(value))
    return built
