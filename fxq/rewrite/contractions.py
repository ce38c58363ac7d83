"""An einsum with a weight is a linear layer, or a batched product where the weight has an axis of heads.

Other products are first written as an einsum.
"""

import math
import string
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from fxq.ir.views import Operation, Variable
from fxq.rewrite.pattern import Pattern, Rule, call
from fxq.rewrite.weights import add_layer, is_learned, permuted, reshaped, size_of


class _Term(NamedTuple):
    """A tensor, with a letter for each axis."""

    variable: Variable
    axes: str

    def size(self, axis: str) -> int:
        return self.variable.shape[self.axes.index(axis)]

    def arranged(self, axes: str) -> Variable:
        return permuted(self.variable, [self.axes.index(axis) for axis in axes])


def _among(axes: Iterable[str], others: str) -> str:
    return "".join(axis for axis in axes if axis in others)


def _without(axes: Iterable[str], others: str) -> str:
    return "".join(axis for axis in axes if axis not in others)


def _parse(op: Operation) -> tuple[list[_Term], str]:
    """The operands and the axes of the result, with letters in place of an ellipsis."""
    left, arrow, result = op["equation"].replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(axis for axis, count in Counter(left).items() if axis.isalpha() and count == 1))
    spare = _without(string.ascii_letters, left)
    terms, widest = [], 0
    for variable, axes in zip(op["tensors"], left.split(","), strict=True):
        hidden = len(variable.shape) - len(axes.replace("...", ""))
        terms.append(_Term(variable, axes.replace("...", spare[:hidden][::-1])))
        widest = max(widest, hidden)
    return terms, result.replace("...", spare[:widest][::-1])


def _split(op: Operation) -> tuple[_Term, _Term, list[_Term], str] | None:
    """An input and a weight that share an axis which is summed over, the other operands, and the result's axes."""
    terms, result = _parse(op)
    plain = [term for term in terms if len(set(term.axes)) == len(term.axes)]  # the others are diagonals
    for weight in (term for term in plain if is_learned(term.variable)):
        for x in (term for term in plain if not term.variable.is_constant):
            rest = [term for term in terms if term is not x and term is not weight]
            summed = _without(_among(x.axes, weight.axes), result + "".join(term.axes for term in rest))
            sizes_agree = all(x.size(axis) == weight.size(axis) for axis in summed)
            if summed and sizes_agree and x.variable.dtype == weight.variable.dtype:
                return x, weight, rest, result
    return None


def _contract(op: Operation) -> Variable:
    parts = _split(op)
    assert parts is not None
    x, weight, rest, result = parts
    product = _product(op, x, weight, result + "".join(term.axes for term in rest))
    if rest or len(product.axes) > len(result):
        return _einsum(op, [product, *rest], result)
    return product.arranged(result)


def _product(op: Operation, x: _Term, weight: _Term, needed: str) -> _Term:
    summed = _without(_among(x.axes, weight.axes), needed)
    columns = _without(weight.axes, x.axes)
    shared = _without(weight.axes, summed + columns)
    heads = "".join(axis for axis in shared if weight.size(axis) > 1)  # along the others, the weight is broadcast
    rows = _without(x.axes, heads + summed)
    head_sizes, summed_sizes, column_sizes = ([weight.size(a) for a in axes] for axes in (heads, summed, columns))
    depth, width = math.prod(summed_sizes), math.prod(column_sizes)
    values = x.arranged(heads + rows + summed)
    if heads:
        leading = [size_of(values, axis) for axis in range(len(heads + rows))]
        matrices = reshaped(weight.arranged(shared + summed + columns), [*head_sizes, depth, width])
        product = add_layer(op, "matmul", call("reshape", values, [*leading[: len(heads)], -1, depth]), matrices)
        shape = [*head_sizes, *leading[len(heads) :], *column_sizes]
        return _Term(call("reshape", product, shape), heads + rows + columns)
    values = call("flatten", values, len(rows)) if len(summed) > 1 else values
    product = add_layer(op, "linear", values, reshaped(weight.arranged(shared + columns + summed), [width, depth]))
    if len(columns) != 1:
        product = call("unflatten", product, -1, column_sizes) if columns else call("squeeze", product, -1)
    return _Term(product, rows + columns)


def _einsum(op: Operation, terms: list[_Term], result: str) -> Variable:
    equation = f"{','.join(term.axes for term in terms)}->{result}"
    einsum = op.graph.add_operation("einsum", [equation, [term.variable for term in terms]])
    einsum._move_before(op)
    return einsum.output


def _unrepeated(matrices: Variable) -> Variable:
    """The one weight that was repeated for each sample of a dynamic batch, if `matrices` are that."""
    repeat = matrices.producer
    if repeat and repeat.type in ("expand", "repeat") and not matrices.is_constant:
        weight = repeat["self"]
        if weight.is_constant and weight.shape in (matrices.shape[1:], (1, *matrices.shape[1:])):
            counts = repeat["size" if repeat.type == "expand" else "repeats"]
            return matrices if any(isinstance(count, Variable) for count in counts[1:]) else weight
    return matrices


def _batched_terms(op: Operation) -> list[_Term]:
    operands = map(_unrepeated, op.inputs[-2:])
    return [_Term(v, axes[-len(v.shape) :]) for v, axes in zip(operands, ("bmk", "bkn"), strict=True)]


def _has_one_weight(*operands: Variable) -> bool:
    return any(map(is_learned, operands)) and not all(variable.is_constant for variable in operands)


def _is_batched_layer(op: Operation) -> bool:
    operands = [term.variable for term in _batched_terms(op)]
    # With a plain weight, `bmm` is a layer as it is.
    return _has_one_weight(*operands) and (op.type != "bmm" or operands != op.inputs)


def _batched(op: Operation) -> Variable:
    product = _einsum(op, _batched_terms(op), "mn" if op.type == "addbmm" else "bmn")
    if op.type == "bmm":
        return product
    product = product if op["alpha"] == 1 else call("mul", product, op["alpha"])
    return call("add", product, op["self"], alpha=op["beta"]) if op["beta"] else product


def _tensordot(op: Operation) -> Variable:
    first, second = op.inputs
    left, right = string.ascii_lowercase[: len(first.shape)], list(string.ascii_uppercase[: len(second.shape)])
    for axis, other in ((-1, -1),) if op.type != "tensordot" else zip(op["dims_self"], op["dims_other"], strict=True):
        right[other] = left[axis]
    terms = [_Term(first, left), _Term(second, "".join(right))]
    return _einsum(op, terms, _without(left, terms[1].axes) + _without(right, left))


def _bilinear(op: Operation) -> Variable:
    terms = [_Term(op["input1"], "...i"), _Term(op["weight"], "oij"), _Term(op["input2"], "...j")]
    product = _einsum(op, terms, "...o")
    return call("add", product, op["bias"]) if op["bias"] else product


def _is_tensordot_layer(op: Operation) -> bool:
    return _has_one_weight(*op.inputs) and all(variable.shape for variable in op.inputs)


RULES = tuple(
    Rule("contraction", Pattern(types, name="op", where=where), rewrite)
    for types, where, rewrite in (
        ("einsum", _split, _contract),
        (("addbmm", "baddbmm", "bmm"), _is_batched_layer, _batched),
        (("inner", "mv", "tensordot"), _is_tensordot_layer, _tensordot),
        ("bilinear", lambda op: _has_one_weight(*op.inputs[:3]), _bilinear),
    )
)
