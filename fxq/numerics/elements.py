"""The types of a format's codes. Each knows its range, how to round to it, and how its codes are stored."""

import bisect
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
    scale_span: tuple[float, float]  # where a block's best scale lies, as shares of the one that covers it
    is_in_onnx = True  # whether fxq writes it there

    @abstractmethod
    def round(self, values: Tensor, *, may_overwrite: bool = False) -> Tensor:
        """To its levels. The caller clamps what lies beyond the range."""

    def moved(self, codes: Tensor, steps: Tensor) -> Tensor:
        """So many levels further, within the range. This may overwrite `codes`."""
        return codes.add_(steps).clamp_(self.lowest, self.highest)

    def steps_between(self, start: Tensor, end: Tensor) -> Tensor:
        return end - start

    def bit_patterns(self, codes: Tensor) -> Tensor:
        """As int32. Integers and tables count from their lowest level, and floats have a sign bit."""
        return (codes - self.lowest).int()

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
        self.scale_span = max(0.5, 1 - 3.5 / bits**2), 1.08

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
    scale_span = 1.0, 1.0

    def __init__(self, exponent_bits: int, dtype: torch.dtype, onnx_type: str) -> None:
        self.exponent_bits, self.dtype, self._onnx_type = exponent_bits, dtype, onnx_type
        self.lowest, self.highest = int(torch.finfo(dtype).min), int(torch.finfo(dtype).max)

    def __str__(self) -> str:
        return f"float8 e{self.exponent_bits}m{7 - self.exponent_bits}"

    def round(self, values: Tensor, *, may_overwrite: bool = False) -> Tensor:
        return values.where(values.abs() > self.highest, values.to(self.dtype).float())

    def pack(self, codes: Tensor, zero_point: Tensor) -> tuple[Tensor, None]:
        return codes.to(self.dtype), None

    def bit_patterns(self, codes: Tensor) -> Tensor:
        return codes.to(self.dtype).view(torch.uint8).int()

    def onnx_type(self, *, packed: bool) -> str:
        return self._onnx_type


class Table(Element):
    """Uneven levels, such as those of IQ4_NL. A code is the level itself, and a tie rounds up."""

    is_uniform, integer_bits, is_in_onnx = False, math.inf, False
    scale_span = 0.8, 1.15
    _cells = 2  # in each unit: enough that every level, and every middle between two, starts a cell

    def __init__(self, levels: tuple[float, ...]) -> None:
        self.levels, self.lowest, self.highest = levels, int(levels[0]), int(levels[-1])
        # Looking up a value's cell is several times faster than searching the levels.
        middles = [self._cells * (low + high) / 2 for low, high in itertools.pairwise(levels)]
        cells = range(self._cells * self.lowest, self._cells * self.highest + 1)
        self._levels = torch.tensor(levels, dtype=torch.float32, device="cpu")
        self._positions = torch.tensor([bisect.bisect(middles, cell) for cell in cells], device="cpu")
        self._nearest = self._levels[self._positions]

    def __str__(self) -> str:
        return f"{len(self.levels)} uneven levels"

    def round(self, values: Tensor, *, may_overwrite: bool = False) -> Tensor:
        return self._looked_up(self._nearest, values)

    def moved(self, codes: Tensor, steps: Tensor) -> Tensor:
        positions = self._looked_up(self._positions, codes).add_(steps).clamp_(0, len(self.levels) - 1)
        return _taken(self._levels, positions)

    def steps_between(self, start: Tensor, end: Tensor) -> Tensor:
        return self._looked_up(self._positions, end) - self._looked_up(self._positions, start)

    def bit_patterns(self, codes: Tensor) -> Tensor:
        return self._looked_up(self._positions, codes).int()

    def pack(self, codes: Tensor, zero_point: Tensor) -> tuple[Tensor, None]:
        return codes.to(torch.int8), None

    def onnx_type(self, *, packed: bool) -> str:
        raise NotImplementedError

    def _looked_up(self, table: Tensor, values: Tensor) -> Tensor:
        cells = (values * self._cells).floor_().sub_(self._cells * self.lowest)
        return _taken(table, cells.nan_to_num_(0.0).clamp_(0, len(table) - 1))


class Float4(Table):
    """E2M1, whose ties round to an even mantissa."""

    scale_span = 0.85, 1.55  # the peak may do better at 4 than at 6, since nothing lies between them
    _cells, _zero = 4, 7

    def __init__(self) -> None:
        magnitudes = 0.5, 1, 1.5, 2, 3, 4, 6
        super().__init__((*(-level for level in reversed(magnitudes)), 0, *magnitudes))

    def __str__(self) -> str:
        return "float4 e2m1"

    def round(self, values: Tensor, *, may_overwrite: bool = False) -> Tensor:
        step = values.abs().clamp_(max=4).mul_(0.5).floor_().clamp_(min=0.5)  # 0.5 below 2, then 1, and 2 from 4 on
        return (values / step).round_().mul_(step)

    def bit_patterns(self, codes: Tensor) -> Tensor:
        return super().bit_patterns(codes.abs()) - self._zero + 8 * (codes < 0).int()

    def pack(self, codes: Tensor, zero_point: Tensor) -> tuple[Tensor, None]:
        return E4M3.pack(codes, zero_point)


E4M3, E5M2 = FLOAT8 = Float8(4, torch.float8_e4m3fn, "FLOAT8E4M3FN"), Float8(5, torch.float8_e5m2, "FLOAT8E5M2")

# Every element, by a format's `bits`, `symmetric`, `rounding` and `exponent_bits`.
ELEMENTS: dict[tuple[int, bool, str, int], Element] = {
    **{(*fields, 0): Integer(*fields) for fields in itertools.product(range(2, 17), (False, True), ROUNDINGS)},
    **{(8, True, "half_even", element.exponent_bits): element for element in FLOAT8},
    (4, True, "half_even", 2): Float4(),
}
TABLES: dict[tuple[int, ...], Element] = {}  # by a format's `levels`


def _taken(table: Tensor, positions: Tensor) -> Tensor:
    return table.to(positions).index_select(0, positions.flatten().int()).view(positions.shape)


def two_to_a_byte(codes: Tensor) -> Tensor:
    """Along the last axis. The first of two takes the low half."""
    even = F.pad(codes, (0, 1)) if codes.shape[-1] % 2 else codes
    return even[..., 0::2] + 16 * even[..., 1::2]


def one_to_a_byte(codes: Tensor, width: int) -> Tensor:
    """Rows from `Element.pack`, with each code on its own."""
    return torch.stack([codes & 15, codes >> 4], -1).flatten(1)[:, :width] if codes.dtype == torch.uint8 else codes
