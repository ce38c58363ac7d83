"""An operator's named, typed arguments."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import fx

from fxq._support import internals
from fxq._support.internals import OpOverload
from fxq.errors import FxqError

# Schemas hold the defaults of these types as integers.
_ENUM_DEFAULTS: dict[str, dict[int, object]] = {
    "ScalarType": {4: torch.int64},
    "Layout": {0: torch.strided},
    "MemoryFormat": {0: torch.contiguous_format},
}
_PLAIN_TYPES: dict[str, tuple[type, ...]] = {
    "bool": (bool,),
    "int": (int,),
    "float": (float, int),
    "number": (float, int, bool),
    "Tensor": (float, int, bool),  # arithmetic takes a number in place of a tensor
    "str": (str,),
    "ScalarType": (torch.dtype,),
    "Device": (torch.device,),
    "Layout": (torch.layout,),
    "MemoryFormat": (torch.memory_format,),
}


def parameters(target: object) -> list[Any]:
    return internals.schema_of(target).arguments if isinstance(target, OpOverload) else []


def element_type(parameter: Any) -> str:
    """`"int"` for `int`, `int[]` and `int[]?` alike."""
    kind = parameter.real_type
    while isinstance(kind, torch.OptionalType | torch.ListType):
        kind = kind.getElementType()
    return str(kind).removeprefix("Sym").replace("Int", "int").replace("Bool", "bool")


def by_name(target: object, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of a call by name, in the schema's order, with defaults filled in."""
    named = {}
    for index, parameter in enumerate(parameters(target)):
        if index < len(args):
            named[parameter.name] = args[index]
        elif parameter.name in kwargs:
            named[parameter.name] = kwargs[parameter.name]
        elif parameter.has_default_value():
            default, names = parameter.default_value, _ENUM_DEFAULTS.get(element_type(parameter))
            named[parameter.name] = names.get(default, default) if names else default
        else:
            raise FxqError(f"{target} needs {parameter.name!r} ({parameter.real_type}).")
    return named


def as_call(target: OpOverload, named: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The inverse of `by_name`."""
    args = tuple(named[p.name] for p in parameters(target) if not p.kwarg_only)
    return args, {p.name: named[p.name] for p in parameters(target) if p.kwarg_only}


def coerce(target: OpOverload, name: str, value: object) -> Any:
    """`value` as the plain Python that the argument's type calls for."""
    schema = {parameter.name: parameter for parameter in parameters(target)}
    if name not in schema:
        valid = ", ".join(f"{p.name} ({p.real_type})" for p in schema.values())
        raise FxqError(f"{target} has no attribute {name!r}. Valid: {valid}.")
    try:
        return _coerce(schema[name].real_type, value, schema[name])
    except TypeError:
        raise FxqError(f"{name!r} of {target} is {schema[name].real_type}, which {value!r} is not.") from None


def _coerce(kind: Any, value: Any, parameter: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(kind, torch.OptionalType):
        return None if value is None else _coerce(kind.getElementType(), value, parameter)
    if isinstance(kind, torch.ListType):
        items = value if isinstance(value, list | tuple) else [value] * (parameter.N or 1)
        return [_coerce(kind.getElementType(), item, parameter) for item in items]
    name = element_type(parameter)
    if isinstance(value, fx.Node) and name in ("Tensor", "int", "float", "number", "bool"):
        return value
    if type(value) not in _PLAIN_TYPES.get(name, ()):
        raise TypeError
    return float(value) if name == "float" else value
