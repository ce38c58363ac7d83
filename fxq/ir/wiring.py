"""Changes to fx nodes that keep a graph ordered and typed. Each happens whole or not at all.

A node's `meta` holds its "type", whether it is "constant", and its `views.Origin`.
"""

import heapq
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import fx

from fxq._support import internals
from fxq.errors import FxqError, first_line
from fxq.ir.operators import type_name
from fxq.ir.types import Type, infer

Call = tuple[tuple[Any, ...], Mapping[str, Any]]


def is_operation(node: fx.Node) -> bool:
    return node.op in ("call_function", "call_module") and node.target is not operator.getitem


def is_variable(node: fx.Node) -> bool:
    return node.meta.get("type") is not None and not isinstance(node.meta["type"], tuple)


def nodes_in(call: Call) -> list[fx.Node]:
    """In the order of the input ports, with repeats."""
    found: list[fx.Node] = []
    fx.map_arg(call, found.append)
    return found


def is_constant(target: object, call: Call) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
    return callable(target) and not is_random and all(node.meta["constant"] for node in nodes_in(call))


def create(graph: fx.Graph, target: Callable[..., Any] | str, call: Call, name: str) -> fx.Node:
    """A new node, as early as its inputs allow."""
    kind = _inferred(target, call, {}, name)
    with graph.inserting_after(max([last_input(graph), *nodes_in(call)])):
        op = "call_module" if isinstance(target, str) else "call_function"
        node = graph.create_node(op, target, call[0], dict(call[1]), name)
    node.meta.update(type=kind, constant=is_constant(target, call))
    unpack(node)
    return node


def last_input(graph: fx.Graph) -> fx.Node:
    return graph.find_nodes(op="placeholder")[-1]


def unpack(node: fx.Node) -> None:
    """Give an operation with several outputs exactly one node for each."""
    if not isinstance(kinds := node.meta["type"], tuple):
        return
    items: dict[Any, fx.Node] = {}
    for user in list(node.users):
        if (first := items.setdefault(user.args[1], user)) is not user or user.args[1] not in range(len(kinds)):
            user.replace_all_uses_with(first)
            node.graph.erase_node(user)
    for index in reversed(range(len(kinds))):
        if index in items:
            node.append(items[index])
        else:
            with node.graph.inserting_after(node):
                items[index] = node.graph.create_node(
                    "call_function", operator.getitem, (node, index), name=f"{node.name}_{index}"
                )
        items[index].meta.update(type=kinds[index], constant=node.meta["constant"])


def unpacked(node: fx.Node, value: Any) -> Iterator[tuple[fx.Node, Any]]:
    """The nodes that stand for the outputs of `node`, each with its part of `value`."""
    if not isinstance(node.meta["type"], tuple):
        yield node, value
        return
    for user in node.users:
        yield from unpacked(user, value[user.args[1]])


def rewire(calls: Mapping[fx.Node, Call], retyped: Mapping[fx.Node, Type] | None = None) -> None:
    """Give nodes new arguments, or leaves new types, and infer again whatever that affects."""
    previous = {node: (node.args, node.kwargs) for node in calls}
    try:
        for node, call in calls.items():
            _hoist(nodes_in(call), before=node)
            node.args, node.kwargs = call[0], dict(call[1])
        changed = [node for node, call in calls.items() if _as_inferred(call) != _as_inferred(previous[node])]
        types, constants = _propagate(changed, dict(retyped or {}))
    except FxqError:
        for node, call in previous.items():
            _hoist(nodes_in(call), before=node)
            node.args, node.kwargs = call
        raise
    for node, kind in types.items():
        node.meta.update(type=kind, constant=constants.get(node, node.meta["constant"]))
    for node in types:
        unpack(node)


def erase_unused(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """Erase those of `nodes` that nothing reads, and all that only they read. Returns what went."""
    erased, waiting = [], list(nodes)
    while waiting:
        node = waiting.pop()
        if node.target is operator.getitem:
            node = node.all_input_nodes[0] if not internals.is_erased(node) else node
        items = [user for user in node.users if user.target is operator.getitem and not user.users]
        if internals.is_erased(node) or node.op in ("placeholder", "output") or len(items) < len(node.users):
            continue
        waiting += node.all_input_nodes
        for unused in (*items, node):
            node.graph.erase_node(unused)
        erased.append(node)
    return erased


def reachable(start: fx.Node, neighbours: Callable[[fx.Node], Iterable[fx.Node]]) -> set[fx.Node]:
    found: set[fx.Node] = set()
    waiting = [start]
    while waiting:
        fresh = set(neighbours(waiting.pop())) - found
        found |= fresh
        waiting += fresh
    return found


def _as_inferred(call: Call) -> str:
    """All that inference sees of a call. As text, since 1, 1.0 and True are equal but give other types."""
    return repr(fx.map_arg(call, lambda node: (node.meta["type"] or node.name, node.meta["constant"])))


def _hoist(inputs: list[fx.Node], before: fx.Node) -> None:
    late = reachable(
        before, lambda node: (n for n in (inputs if node is before else node.all_input_nodes) if n >= before)
    )
    if before in late:
        raise FxqError(f"That would make {before.name!r} depend on its own result. Connect it to something upstream.")
    for node in sorted(late):
        before.prepend(node)


def _propagate(
    changed: Iterable[fx.Node], types: dict[fx.Node, Type]
) -> tuple[dict[fx.Node, Type], dict[fx.Node, bool]]:
    constants: dict[fx.Node, bool] = {}
    seen = {*changed, *(user for node in types for user in node.users)}
    waiting = sorted(seen)
    while waiting:
        node = heapq.heappop(waiting)
        if node.op == "output":
            continue
        if node.target is operator.getitem and not node.users and node.args[1] >= len(types[node.args[0]]):  # type: ignore[index,operator,arg-type]
            continue  # an output that is gone and that nothing reads
        call = node.args, node.kwargs
        types[node] = _inferred(node.target, call, types, node.name)
        inputs_constant = all(constants.get(n, n.meta["constant"]) for n in node.all_input_nodes)
        constants[node] = inputs_constant and is_constant(node.target, ((), {}))
        if (types[node], constants[node]) != (node.meta["type"], node.meta["constant"]):
            for user in node.users.keys() - seen:
                seen.add(user)
                heapq.heappush(waiting, user)
    return types, constants


def _inferred(target: Callable[..., Any] | str, call: Call, pending: Mapping[fx.Node, Type], name: str) -> Type:
    if isinstance(target, str):  # a quantizer
        return pending.get(call[0][0], call[0][0].meta["type"])
    try:
        return infer(target, call, pending)
    except Exception as error:
        given = ", ".join(str(pending.get(node, node.meta["type"])) for node in nodes_in(call))
        raise FxqError(f"{name!r} ({type_name(target)}) cannot work on ({given}): {first_line(error)}.") from error
