"""Operators on complex tensors, as operators on their parts. The exporter translates few of them."""

from typing import Any

import torch
from torch import Tensor

from fxq._support.internals import tree_leaves, tree_map_only
from fxq.onnx.operators.table import again, corrects

_aten = torch.ops.aten


def parts(values: Tensor) -> tuple[Tensor, Tensor]:
    if not values.is_complex():
        return values, torch.zeros_like(values)
    pairs = torch.view_as_real(values.resolve_conj())
    return pairs.select(-1, 0), pairs.select(-1, 1)


def _has_complex(*arguments: Any) -> bool:
    return any(v.is_complex() if isinstance(v, Tensor) else isinstance(v, complex) for v in tree_leaves(arguments))


def _on_parts(operator: Any, arguments: Any, *choices: int) -> Any:
    """`operator` on the real (0) or imaginary (1) part of each complex argument, in turn."""
    remaining = iter(choices)
    chosen = tree_map_only(Tensor, lambda v: parts(v)[next(remaining)] if v.is_complex() else v, list(arguments))
    return again(operator, *chosen)


@corrects(
    "reshape flatten.using_ints unflatten.int unsqueeze expand repeat select.int narrow index.Tensor index_select",
    "gather chunk split.Tensor split_with_sizes unbind.int movedim.int slice_scatter select_scatter cumsum unfold",
    passes_operator=True,
)
def _each_part(operator: Any, *arguments: Any) -> Any:
    """For operators that treat the two parts alike."""
    if not _has_complex(arguments):
        return None
    real, imaginary = (_on_parts(operator, arguments, *[part] * 2) for part in (0, 1))
    if isinstance(real, Tensor):
        return torch.complex(real, imaginary)
    return [torch.complex(*pair) for pair in zip(real, imaginary, strict=True)]


@corrects("pad constant_pad_nd", passes_operator=True)
def _pad(operator: Any, values: Tensor, *settings: Any) -> Tensor | None:
    if not values.is_complex():
        return None
    real, imaginary = parts(values)
    return torch.complex(again(operator, real, *settings), again(operator, imaginary, *settings[:-1], 0.0))


@corrects("einsum", passes_operator=True)
def _einsum(operator: Any, equation: str, operands: list[Tensor], path: Any) -> Tensor | None:
    if not (count := sum(operand.is_complex() for operand in operands)):
        return None
    totals: list[Any] = [0, 0]
    for bits in range(2**count):  # each imaginary factor turns the product by a quarter
        term = _on_parts(operator, (equation, operands, path), *(bits >> place & 1 for place in range(count)))
        turns = bits.bit_count()
        totals[turns % 2] += -term if turns % 4 > 1 else term
    return torch.complex(*totals)


@corrects("mul.Tensor mul.Scalar")
def _times_number(values: Tensor, factor: Any) -> Tensor | None:
    if not isinstance(factor, complex):
        return None
    real, imaginary = parts(values if values.is_complex() else values.float())
    return torch.complex(real * factor.real - imaginary * factor.imag, real * factor.imag + imaginary * factor.real)


@corrects("exp")
def _exp(values: Tensor) -> Tensor | None:
    if not values.is_complex():
        return None
    real, imaginary = parts(values)
    return torch.polar(real.exp(), imaginary)


@corrects("angle")
def _angle(values: Tensor) -> Tensor | None:
    return again(_aten.atan2.default, *reversed(parts(values))) if values.is_complex() else None


@corrects("pow.Tensor_Scalar")
def _power(values: Tensor, exponent: Any) -> Tensor | None:
    if not values.is_complex() or isinstance(exponent, complex):
        return None
    return values * values if exponent == 2 else torch.polar(values.abs() ** exponent, _angle(values) * exponent)
