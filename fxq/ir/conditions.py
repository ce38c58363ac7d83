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

import torch

Term = int | float | str | tuple[Any, ...]  # a number, the name of an axis, or an operation's name and operands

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

    def value(term: Term) -> Any:
        if isinstance(term, tuple):
            return apply(term[0], *[value(operand) for operand in term[1:]])
        if isinstance(term, str) and term not in sizes:
            raise ValueError(f"not a condition on sizes: {condition}")
        return sizes[term] if isinstance(term, str) else term

    return value(_term_of(condition))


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

    def names(term: Term) -> list[str]:
        if isinstance(term, tuple):
            return [name for operand in term[1:] for name in names(operand)]
        return [term] if isinstance(term, str) else []

    return list(dict.fromkeys(names(_term_of(condition))))


@torch.compiler.assume_constant_result  # it cannot follow the parser
def _term_of(condition: str) -> Term:
    return _parse(condition)


@lru_cache(maxsize=4096)
def _parse(condition: str) -> Term:
    def term(node: ast.expr) -> Term:
        match node:
            case ast.Constant(int(leaf) | float(leaf)) | ast.Name(leaf):
                return leaf
            case ast.UnaryOp(op, operand):
                return operation(type(op).__name__, [operand])
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return operation(type(op).__name__, [left, right])
            case ast.BoolOp(op, operands):
                return operation(type(op).__name__, operands)
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name), operands):
                return operation(name, operands)
        raise ValueError(f"not a condition on sizes: {condition}")

    def operation(name: str, nodes: list[ast.expr]) -> Term:
        if name not in _OPERATIONS or not nodes:
            raise ValueError(f"not a condition on sizes: {condition}")
        first, *others = map(term, nodes)
        return reduce(lambda left, right: (name, left, right), others, first) if others else (name, first)

    return term(ast.parse(condition, mode="eval").body)
