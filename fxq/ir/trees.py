"""The nesting of a model's arguments and results, apart from the tensors in it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from fxq.errors import FxqError

CONSTANT_TYPES = (type(None), bool, int, float, str, torch.dtype)


class Record(dict[str, Any]):
    """Stands in for a result whose class is not at hand. Its fields read by name, by attribute and by position."""

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


@dataclass(frozen=True)
class Tree:
    kind: Literal["leaf", "constant", "tuple", "list", "dict", "record"]
    keys: tuple[Any, ...] = ()
    children: tuple[Tree, ...] = ()
    value: Any = None  # of a constant; of a record, "module:name" of its dataclass or namedtuple
    cls: type | None = field(default=None, compare=False)

    @staticmethod
    def of(value: Any, path: str) -> Tree:
        if isinstance(value, Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
            return Tree("leaf")
        if isinstance(value, CONSTANT_TYPES):
            return Tree("constant", value=value)
        items = _items(value)
        if items is None:
            raise FxqError(
                f"{path} is a {type(value).__name__}; a graph takes and gives only tensors, numbers and strings, in "
                "tuples, lists, dicts and dataclasses. Wrap the model in a module that converts it or leaves it out."
            )
        keys, children = tuple(items), tuple(Tree.of(item, f"{path}[{key!r}]") for key, item in items.items())
        if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
            cls = type(value)
            return Tree("record", keys, children, f"{cls.__module__}:{cls.__qualname__}", cls)
        kind = "dict" if isinstance(value, Mapping) else "list" if isinstance(value, list) else "tuple"
        return Tree(kind, keys, children)  # type: ignore[arg-type]

    def flatten(self, value: Any, path: str) -> list[Any]:
        """The leaves of `value`, which must be nested like this tree."""
        if self.kind == "leaf":
            return [value]
        if self.kind == "constant":
            if not isinstance(value, CONSTANT_TYPES) or value != self.value:
                raise FxqError(f"{path} was {self.value!r} when the model was captured, and is fixed to that.")
            return []
        items = _items(value)
        if items is None or items.keys() != set(self.keys):
            raise FxqError(f"{path} must hold the items {list(self.keys)}, as when the model was captured.")
        pairs = zip(self.keys, self.children, strict=True)
        return [leaf for key, child in pairs for leaf in child.flatten(items[key], f"{path}[{key!r}]")]

    def build(self, leaves: Iterator[Any]) -> Any:
        if self.kind in ("leaf", "constant"):
            return next(leaves) if self.kind == "leaf" else self.value
        values = [child.build(leaves) for child in self.children]
        if self.kind in ("list", "tuple"):
            return values if self.kind == "list" else tuple(values)
        items = dict(zip(self.keys, values, strict=True))
        return items if self.kind == "dict" else (self.cls or Record)(**items)

    def leaf_paths(self) -> list[tuple[Any, ...]]:
        if self.kind == "leaf":
            return [()]
        return [
            (key, *path) for key, child in zip(self.keys, self.children, strict=True) for path in child.leaf_paths()
        ]

    def with_leaf(self, name: str) -> Tree:
        """This result with one more tensor at its end."""
        if self.kind not in ("tuple", "list", "dict"):
            return Tree("tuple", (0, 1), (self, Tree("leaf")))
        key = name if self.kind == "dict" else len(self.keys)
        return Tree(self.kind, (*self.keys, key), (*self.children, Tree("leaf")))


def _items(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value.items())
    if dataclasses.is_dataclass(value):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return None
