"""Conditions on the sizes of inputs, such as `length <= 512`, under which a captured graph equals its model.

They are interpreted, never evaluated as Python, because they also come from files.
"""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod, ast.USub: operator.neg, ast.Not: operator.not_, ast.Eq: operator.eq, ast.NotEq: operator.ne,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge, ast.And: all, ast.Or: any,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {"min": min, "max": max}


def holds(condition: str, sizes: Mapping[str, int]) -> bool:
    """Raises ValueError for anything but integer arithmetic on the names in `sizes`."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name) if name in sizes:
                return sizes[name]
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(operand))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(left), value(right))
            case ast.BoolOp(op, operands):
                return _OPERATORS[type(op)](value(operand) for operand in operands)
            case ast.Call(ast.Name(name), arguments) if name in _FUNCTIONS:
                return _FUNCTIONS[name](value(argument) for argument in arguments)
        raise ValueError(f"not a condition on sizes: {condition}")

    try:
        return bool(value(_parse(condition)))
    except ZeroDivisionError:
        return False


@lru_cache(maxsize=4096)
def _parse(condition: str) -> ast.expr:
    return ast.parse(condition, mode="eval").body
