"""The fx module that holds a graph's nodes and tensors."""

import itertools
import keyword
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxq.ir import schema

_RESERVED = frozenset(dir(fx.GraphModule(nn.Module(), fx.Graph())))


class _Module(fx.GraphModule):
    """Pickles as its nodes. fx would trace its code again, which loses their types and fails on a branch."""

    def __reduce__(self) -> tuple[Any, ...]:
        nodes = [
            (node.name, node.op, node.target, _by_name(node.args), _by_name(dict(node.kwargs)), node.meta)
            for node in self.graph.nodes
        ]
        tensors = (
            named(recurse=False, remove_duplicate=False) for named in (self.named_parameters, self.named_buffers)
        )
        stored = [*self.named_children(), *itertools.chain(*tensors)]
        return new_module, (), (nodes, stored)

    def __setstate__(self, state: tuple[list[Any], list[Any]]) -> None:
        entries, stored = state
        for name, value in stored:
            put(self, name, value)
        nodes: dict[_NodeName, fx.Node] = {}
        for name, op, target, *call, meta in entries:
            args, kwargs = fx.node.map_aggregate(call, lambda one: nodes[one] if isinstance(one, _NodeName) else one)
            nodes[name] = self.graph.create_node(op, target, args, dict(kwargs), name)
            nodes[name].meta = meta
        self.recompile()


class _NodeName(str):
    """Stands for a node among arguments."""


def _by_name(arguments: Any) -> Any:
    return fx.map_arg(arguments, lambda node: _NodeName(node.name))


def new_module() -> fx.GraphModule:
    return _Module(nn.Module(), fx.Graph())


def free_path(module: nn.Module, wanted: str) -> str:
    """`wanted`, changed as little as it takes to be a new attribute path that is safe in generated code."""
    *parents, leaf = (_safe(part) for part in wanted.split("."))
    owner: Any = module
    for index, part in enumerate(parents):
        while hasattr(owner, part) and type(getattr(owner, part)) is not nn.Module:
            part += "_"
        parents[index], owner = part, getattr(owner, part, None)
    name, count = leaf, 0
    while hasattr(owner, name):
        count += 1
        name = f"{leaf}_{count}"
    return ".".join([*parents, name])


def put(module: nn.Module, path: str, value: Tensor | nn.Module) -> None:
    """Store a parameter, a buffer or a submodule, in place of whatever was there."""
    *parents, leaf = path.split(".")
    for part in parents:
        if not hasattr(module, part):
            module.add_module(part, nn.Module())
        module = getattr(module, part)
    if isinstance(value, nn.Parameter | nn.Module) or hasattr(module, leaf):
        setattr(module, leaf, value)
    else:
        module.register_buffer(leaf, value)


def get(module: nn.Module, path: object) -> Any:
    return operator.attrgetter(str(path))(module)


def drop(module: nn.Module, path: str) -> None:
    """Delete an attribute, and the containers that this leaves empty."""
    parent, _, leaf = path.rpartition(".")
    owner = module.get_submodule(parent)
    delattr(owner, leaf)
    if parent and not [*owner.children(), *owner.parameters(False), *owner.buffers(False)]:
        drop(module, parent)


def graph_modules(module: nn.Module) -> list[fx.GraphModule]:
    """`module` and the bodies of its control flow."""
    return [inner for inner in module.modules() if isinstance(inner, fx.GraphModule)]


def map_arguments(module: fx.GraphModule, function: Callable[[Any], Any]) -> None:
    """Apply `function` to every argument of every call, in subgraphs too."""
    for inner in graph_modules(module):
        for node in inner.graph.nodes:
            if schema.parameters(node.target):
                node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), function)
        inner.recompile()


def retarget(module: fx.GraphModule, device: torch.device) -> None:
    """Point the `device=` arguments that capture fixed at another device."""
    map_arguments(module, lambda value: device if isinstance(value, torch.device) else value)


def _safe(part: str) -> str:
    part = re.sub(r"\W", "_", part, flags=re.ASCII) or "_"
    return f"{part}_" if part in _RESERVED or keyword.iskeyword(part) or re.fullmatch("__.*[^_]__", part) else part
