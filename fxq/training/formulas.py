"""A slice of a graph as a function that runs among the user's own code, on their own tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxq.ir import storage, wiring
from fxq.ir.views import Variable

# Where a tensor of the graph is read at each call: an object, and a path from there.
Home = tuple[Any, str]


class NotGivenError(Exception):
    """The slice would need an input of the graph."""


@dataclass(frozen=True)
class _Slot:
    index: int


class Formula:
    """Computes `wanted` from `given`, in float32. It holds no node, so that it copies and compiles as plain Python.

    Args:
        home_of: finds a stored tensor by its name. What it does not find stays the graph's.
        stand_ins: functions that run in place of some operators.
    """

    def __init__(
        self,
        given: Sequence[Variable],
        wanted: Sequence[Variable],
        home_of: Callable[[str], Home | None],
        stand_ins: Mapping[Any, Callable[..., Any]] | None = None,
    ) -> None:
        slots = {variable._node: _Slot(index) for index, variable in enumerate(given)}
        needed, waiting = set[fx.Node](), [variable._node for variable in wanted]
        while waiting:
            if (node := waiting.pop()) not in slots and node not in needed:
                needed.add(node)
                waiting += [] if _size_among(given, node) else node.all_input_nodes
        self._steps: list[tuple[Any, Any, dict[str, Any]]] = []
        for node in sorted(needed):
            args, kwargs = fx.map_arg((_size_among(given, node) or node.args, node.kwargs), slots.__getitem__)  # type: ignore[arg-type]
            function: Any = (stand_ins or {}).get(node.target, node.target)
            if node.op == "placeholder":
                raise NotGivenError(node.name)
            if node.op == "call_module":
                function = storage.get(node.graph.owning_module, node.target)  # type: ignore[arg-type]
            elif node.op == "get_attr" and (home := home_of(str(node.target))):
                function, args = _read, (home[0], home[1].split("."))
            elif node.op == "get_attr":
                function, args = _moved, (storage.get(node.graph.owning_module, node.target), torch.device("cpu"))  # type: ignore[arg-type]
            slots[node] = _Slot(len(given) + len(self._steps))
            self._steps.append((function, _plain(args), {name: _plain(own) for name, own in kwargs.items()}))
        self._wanted = [slots[variable._node].index for variable in wanted]

    def __call__(self, given: Sequence[Tensor]) -> list[Any]:
        values, device = [_in_float32(tensor) for tensor in given], given[0].device
        for function, args, kwargs in self._steps:
            named = {name: _filled(own, values, device) for name, own in kwargs.items()}
            values.append(function(*_filled(args, values, device), **named))
        return [values[index] for index in self._wanted]


def _size_among(given: Sequence[Variable], node: fx.Node) -> tuple[fx.Node, int] | None:
    """Tracing reads each dynamic size where it first stands, which may be far upstream. This finds a nearer place."""
    if node.target is not torch.ops.aten.sym_size.int or any(own._node in node.all_input_nodes for own in given):
        return None
    source, wanted = node.all_input_nodes[0], node.meta["type"].example
    if any(
        own._node < source and own._node in wiring.reachable(source, lambda one: one.all_input_nodes)
        for own in given
        if not own.is_constant
    ):
        return None
    places = [
        (own._node, axis)
        for own in given
        if not own.is_constant
        for axis, size in enumerate(own.shape)
        if size == wanted
    ]
    return min(places, key=lambda place: place[1] != node.args[1], default=None)


def _plain(value: Any) -> Any:
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _filled(value: Any, values: Sequence[Any], device: torch.device) -> Any:
    if isinstance(value, list):
        return [_filled(item, values, device) for item in value]
    return values[value.index] if isinstance(value, _Slot) else device if isinstance(value, torch.device) else value


def _read(owner: Any, path: Sequence[str]) -> Tensor:
    for name in path:
        owner = getattr(owner, name)
    return _in_float32(owner)


def _moved(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, Tensor) else value


def _in_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor
