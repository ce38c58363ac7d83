"""The types of a format's codes. Each knows its range, how to round to it, and how its codes are stored."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def _away_from_zero(values: Tensor) -> Tensor:
    return values.abs().ceil_().copysign_(values)


def _ties(direction: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    # Not floor(x + 0.5): that sum itself rounds, just below a tie.
    return lambda values: direction(values).where(values.frac().abs_() == 0.5, values.round())


ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "half_even": Tensor.round,
    "half_up": _ties(Tensor.ceil),
    "half_down": _ties(Tensor.floor),
    "half_toward_zero": _ties(Tensor.trunc),
    "half_away_from_zero": _ties(_away_from_zero),
    "toward_zero": Tensor.trunc,
    "away_from_zero": _away_from_zero,
}


class Element(ABC):
    lowest: int
    highest: int
    is_uniform: bool  # whether its levels are evenly spaced
    integer_bits: float  # of the narrowest integer that holds its codes; infinite if they are not integers
    first_opset: int  # in which ONNX quantizes to it

    @abstractmethod
    def round(self, values: Tensor, *, may_overwrite: bool = False) -> Tensor:
        """To its levels. What lies beyond the range stays beyond it."""

    @abstractmethod
    def pack(self, codes: Tensor, zero_point: Tensor) -> tuple[Tensor, Tensor | None]:
        """Rows of codes as PyTorch's kernels read them, and the zero point of those, unless it is 0."""

    @abstractmethod
    def onnx_type(self, *, packed: bool) -> str:
        """What holds a code in a file: at least a byte, unless `packed`."""


class Integer(Element):
    is_uniform = True

    def __init__(self, bits: int, signed: bool, rounding: str) -> None:
        self.bits, self.signed, self.rounding = bits, signed, rounding
        self.lowest = -(2 ** (bits - 1)) if signed else 0
        self.highest = self.lowest + 2**bits - 1
        self.integer_bits, self.first_opset = bits, 13 if bits <= 8 else 21

    def __str__(self) -> str:
        return f"{'int' if self.signed else 'uint'}{self.bits}"

    def round(self, values: Tensor, *, may_overwrite: bool = False) -> Tensor:
        return values.round_() if may_overwrite and self.rounding == "half_even" else ROUNDINGS[self.rounding](values)

    def pack(self, codes: Tensor, zero_point: Tensor) -> tuple[Tensor, Tensor | None]:
        """Up to 4 bits, two codes share a byte and count from 0. Wider ones are signed."""
        if self.bits <= 4:
            return two_to_a_byte(codes + 8 * self.signed).byte(), (zero_point + 8 * self.signed).byte()
        dtype = torch.int8 if self.bits <= 8 else torch.int16
        shift = torch.iinfo(dtype).min
        return (codes.to(dtype), None) if self.signed else ((codes + shift).to(dtype), (zero_point + shift).to(dtype))

    def onnx_type(self, *, packed: bool) -> str:
        return f"{'INT' if self.signed else 'UINT'}{4 if packed and self.bits <= 4 else 8 if self.bits <= 8 else 16}"


class Float8(Element):
    is_uniform, integer_bits, first_opset = False, math.inf, 19

    def __init__(self, exponent_bits: int, dtype: torch.dtype, onnx_type: str) -> None:
        self.exponent_bits, self.dtype, self._onnx_type = exponent_bits, dtype, onnx_type
        self.lowest, self.highest = int(torch.finfo(dtype).min), int(torch.finfo(dtype).max)

    def __str__(self) -> str:
        return f"float8 e{self.exponent_bits}m{7 - self.exponent_bits}"

    def round(self, values: Tensor, *, may_overwrite: bool = False) -> Tensor:
        return values.where(values.abs() > self.highest, values.to(self.dtype).float())

    def pack(self, codes: Tensor, zero_point: Tensor) -> tuple[Tensor, None]:
        return codes.to(self.dtype), None

    def onnx_type(self, *, packed: bool) -> str:
        return self._onnx_type


E4M3, E5M2 = FLOAT8 = Float8(4, torch.float8_e4m3fn, "FLOAT8E4M3FN"), Float8(5, torch.float8_e5m2, "FLOAT8E5M2")

# Every element, by a format's `bits`, `symmetric`, `rounding` and `exponent_bits`.
ELEMENTS: dict[tuple[int, bool, str, int], Element] = {
    **{(*fields, 0): Integer(*fields) for fields in itertools.product(range(2, 17), (False, True), ROUNDINGS)},
    **{(8, True, "half_even", element.exponent_bits): element for element in FLOAT8},
}


def two_to_a_byte(codes: Tensor) -> Tensor:
    """Along the last axis. The first of two takes the low half."""
    even = F.pad(codes, (0, 1)) if codes.shape[-1] % 2 else codes
    return even[..., 0::2] + 16 * even[..., 1::2]


def one_to_a_byte(codes: Tensor, width: int) -> Tensor:
    """Rows from `Element.pack`, with each code on its own."""
    return torch.stack([codes & 15, codes >> 4], -1).flatten(1)[:, :width] if codes.dtype == torch.uint8 else codes
