"""The fx module that holds a graph's nodes and tensors."""

import keyword
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxq.ir import schema

_RESERVED = frozenset(dir(fx.GraphModule(nn.Module(), fx.Graph())))


def new_module() -> fx.GraphModule:
    return fx.GraphModule(nn.Module(), fx.Graph())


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
