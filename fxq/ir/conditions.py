"""Conditions on the sizes of inputs, such as `length <= 512`, under which a captured graph equals its model.

They are interpreted, never evaluated as Python, because they also come from files.
"""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from functools import lru_cache, reduce
from typing import Any

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add, "Sub": operator.sub, "Mult": operator.mul, "Div": operator.truediv, "Mod": operator.mod,
    "FloorDiv": operator.floordiv, "Pow": math.pow, "USub": operator.neg, "Not": operator.not_, "And": operator.and_,
    "Or": operator.or_, "Eq": operator.eq, "NotEq": operator.ne, "Lt": operator.lt, "LtE": operator.le,
    "Gt": operator.gt, "GtE": operator.ge, "min": min, "max": max, "abs": abs, "floor": math.floor, "ceil": math.ceil,
    "trunc": math.trunc, "round": round, "sqrt": math.sqrt, "sym_float": float, "assumed": bool,
}  # fmt: skip


def holds(condition: str, sizes: Mapping[str, int]) -> bool:
    """Raises ValueError for anything but arithmetic on the names in `sizes`."""
    try:
        return bool(interpret(condition, sizes, lambda name, *operands: _OPERATIONS[name](*operands)))
    except (ArithmeticError, TypeError):
        return False


def interpret(condition: str, sizes: Mapping[str, Any], apply: Callable[..., Any]) -> Any:
    """`apply` computes each operation, from its name in Python's grammar and its one or two operands."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(number) | float(number)):
                return number
            case ast.Name(name) if name in sizes:
                return sizes[name]
            case ast.UnaryOp(op, operand):
                return applied(type(op).__name__, [operand])
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return applied(type(op).__name__, [left, right])
            case ast.BoolOp(op, operands):
                return applied(type(op).__name__, operands)
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name), operands):
                return applied(name, operands)
        raise ValueError(f"not a condition on sizes: {condition}")

    def applied(name: str, nodes: list[ast.expr]) -> Any:
        if name not in _OPERATIONS:
            raise ValueError(f"not a condition on sizes: {condition}")
        operands = list(map(value, nodes))
        return apply(name, *operands) if len(operands) == 1 else reduce(lambda *two: apply(name, *two), operands)

    return value(_parse(condition))


def assumed(condition: str) -> str:
    """Marks one that an operator sets for itself. Beyond it the operator fails, or only lays its result out otherwise.

    Neither makes a file wrong, so files do not check it.
    """
    return f"assumed({condition})"


def is_assumed(condition: str) -> bool:
    return condition.startswith("assumed(")


def substituted(condition: str, values: Mapping[str, object]) -> str:
    return re.sub(r"\w+", lambda word: str(values.get(word[0], word[0])), condition)


def axes_in(condition: str) -> list[str]:
    """The names of the axes that it speaks of."""
    nodes = list(ast.walk(_parse(condition)))
    functions = {inner for node in nodes if isinstance(node, ast.Call) for inner in ast.walk(node.func)}
    return list(dict.fromkeys(node.id for node in nodes if isinstance(node, ast.Name) and node not in functions))


@lru_cache(maxsize=4096)
def _parse(condition: str) -> ast.expr:
    return ast.parse(condition, mode="eval").body
