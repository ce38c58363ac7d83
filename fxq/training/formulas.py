"""A slice of a graph as a function that runs among the user's own code, on their own tensors."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxq.ir.views import Variable

# Where a tensor of the graph is read at each call: an object, and a path from there.
Home = tuple[Any, str]
_DEVICE = torch.device("cpu")  # any device among a step's arguments stands for that of the call


class NotGivenError(Exception):
    """The slice would need an input of the graph."""


class Shortcut(NamedTuple):
    """`function` gives `outputs` from the `stored` tensors, in place of the operations in between."""

    function: Callable[..., Sequence[Tensor]]
    stored: list[Variable]
    outputs: list[Variable]


@dataclass(frozen=True)
class _Slot:
    """A value, or one of its `items`."""

    index: int
    items: tuple[int, ...] = ()

    def __getitem__(self, item: int) -> "_Slot":
        return _Slot(self.index, (*self.items, item))


class Formula:
    """Computes `wanted` from `given`, in float32. It holds no node, so that it copies and compiles as plain Python.

    Args:
        home_of: finds a stored tensor by its name. What it does not find stays the graph's.
        stand_ins: functions that run in place of some operators.
        shortcuts: by each of their outputs.
    """

    def __init__(
        self,
        given: Sequence[Variable],
        wanted: Sequence[Variable],
        home_of: Callable[[str], Home | None],
        stand_ins: Mapping[Any, Callable[..., Any]] | None = None,
        shortcuts: Mapping[Variable, Shortcut] | None = None,
    ) -> None:
        shortcuts = shortcuts or {}
        slots = {variable: _Slot(index) for index, variable in enumerate(given)}
        self._steps: list[tuple[Any, Any, dict[str, Any]]] = []

        def step(function: Any, args: Any, kwargs: Mapping[str, Any]) -> _Slot:
            self._steps.append((function, _plain(args), {name: _plain(value) for name, value in kwargs.items()}))
            return _Slot(len(given) + len(self._steps) - 1)

        def read(variable: Variable) -> _Slot:
            if home := home_of(variable.name):
                return step(_read, (home[0], home[1].split("."), _DEVICE), {})
            return step(Tensor.to, (variable.value.detach(), _DEVICE), {})

        for variable in _needed(given, wanted, shortcuts):
            if variable in slots:  # another output of an operation that has run
                continue
            if shortcut := shortcuts.get(variable):
                result = step(shortcut.function, [slots.get(stored) or read(stored) for stored in shortcut.stored], {})
                slots = {output: result[index] for index, output in enumerate(shortcut.outputs)} | slots
            elif size := _size_among(given, variable):
                slots[variable] = step(torch.ops.aten.sym_size.int, (slots[size[0]], size[1]), {})
            elif op := variable.producer:
                result = step((stand_ins or {}).get(op._operator, op._operator), *op._call(slots.__getitem__))
                slots = op._results(result) | slots
            else:
                slots[variable] = read(variable)
        self._wanted = [slots[variable] for variable in wanted]

    def __call__(self, given: Sequence[Tensor]) -> list[Any]:
        values = [_in_float32(tensor) for tensor in given]
        device = ([tensor for tensor in given if not tensor.is_cpu] or given)[0].device  # lengths stay on the CPU
        for function, args, kwargs in self._steps:
            named = {name: _filled(value, values, device) for name, value in kwargs.items()}
            values.append(function(*_filled(args, values, device), **named))
        return _filled(self._wanted, values, device)


def _needed(given: Sequence[Variable], wanted: Sequence[Variable], shortcuts: Container[Variable]) -> list[Variable]:
    found, waiting = set(given), list(wanted)
    while waiting:
        if (variable := waiting.pop()) not in found:
            if not (variable.producer or variable.is_parameter):
                raise NotGivenError(variable.name)
            found.add(variable)
            if variable.producer and variable not in shortcuts and not _size_among(given, variable):
                waiting += variable.producer.inputs
    return sorted(found - set(given))


def _size_among(given: Sequence[Variable], size: Variable) -> tuple[Variable, int] | None:
    """Tracing reads each dynamic size where it first stands, which may be far upstream. This finds a nearer place."""
    if not (op := size.producer) or op.type != "sym_size":
        return None
    varying = [variable for variable in given if not variable.is_constant]
    if any(variable in step.inputs for step in (op, *op.upstream()) for variable in varying):
        return None
    length = op.inputs[0].shape[op["dim"]]
    places = [(variable, axis) for variable in varying for axis, one in enumerate(variable.shape) if one == length]
    return min(places, key=lambda place: place[1] != op["dim"], default=None)


def _plain(value: Any) -> Any:
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _filled(value: Any, values: Sequence[Any], device: torch.device) -> Any:
    if isinstance(value, list):
        return [_filled(item, values, device) for item in value]
    if not isinstance(value, _Slot):
        return device if isinstance(value, torch.device) else value
    found = values[value.index]
    for item in value.items:
        found = found[item]
    return found


def _read(owner: Any, path: Sequence[str], device: torch.device) -> Tensor:
    for name in path:
        owner = getattr(owner, name)
    return _in_float32(owner).to(device)


def _in_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor
