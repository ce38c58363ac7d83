"""The user's choices for parts of their model."""

import itertools
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from fxq.errors import FxqError, suggest
from fxq.ir.graph import Graph
from fxq.ir.views import Operation
from fxq.planning.backend import Backend
from fxq.planning.schemes import Scheme

Overrides = Mapping[str | type, str | Scheme]


def parse_overrides(overrides: Overrides | None, backend: Backend) -> dict[str | type, Scheme | None]:
    """None stands for float."""
    if not isinstance(overrides, Mapping | None) or not all(isinstance(key, str | type) for key in overrides or ()):
        raise FxqError(
            "overrides maps module paths or types to schemes, such as {'head.*': 'float', nn.Embedding: 'w8'}."
        )
    return {key: None if choice == "float" else backend._scheme(choice) for key, choice in (overrides or {}).items()}


def resolve_overrides(graph: Graph, overrides: Overrides | None, backend: Backend) -> dict[Operation, Scheme | None]:
    """The choice for each operation inside a module that an override matches. Of several, the last holds."""
    chosen: dict[Operation, Scheme | None] = {}
    for key, scheme in parse_overrides(overrides, backend).items():
        modules = matching_modules(graph._module_types, key)
        inside = [op for op in graph.operations.values() if lies_within(op.module, modules)]
        if not inside:
            graph._notes.append(f"The override {_name(key)!r} has no effect: what it matches was folded or never runs.")
        chosen |= dict.fromkeys(inside, scheme)
    return chosen


def overrides_by_part(
    module_types: Mapping[str, list[str]], overrides: Overrides, parts: Sequence[str]
) -> dict[str, Overrides]:
    """Overrides in terms of a whole model, restated by the paths within each of its parts."""
    restated: dict[str, dict[str | type, str | Scheme]] = {part: {} for part in parts}
    for key, choice in overrides.items():
        for path, part in itertools.product(sorted(matching_modules(module_types, key)), parts):
            if part in _enclosing(path) or path in _enclosing(part):
                inner = path[len(part) + 1 :]
                restated[part].pop(inner, None)  # so that it comes last
                restated[part][inner] = choice
    return dict(restated)


def lies_within(path: str, modules: set[str]) -> bool:
    return not modules.isdisjoint(_enclosing(path))


def matching_modules(module_types: Mapping[str, list[str]], key: str | type, role: str = "override") -> set[str]:
    if isinstance(key, type):
        found = {path for path, types in module_types.items() if f"{key.__module__}.{key.__qualname__}" in types}
        names = list(dict.fromkeys(types[0].rpartition(".")[2] for types in module_types.values()))
    else:
        found = {path for path in module_types if path == key or fnmatchcase(path, key) or fnmatchcase(f"{path}.", key)}
        names = list(filter(None, module_types))
    if not found:
        raise FxqError(f"The {role} {_name(key)!r} matches none of the model's modules. {suggest(_name(key), names)}")
    return found


def _name(key: str | type) -> str:
    return key.__name__ if isinstance(key, type) else key


def _enclosing(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]
