"""A weight as its integers."""

import math
from collections.abc import Callable, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxq.numerics.formats import FLOAT8
from fxq.numerics.quantizers import WeightQuantizer, in_blocks


class Exact(nn.Module):
    """Its buffers follow the model between devices, but keep their types. A scale in 16 bits would be another."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def moved(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(moved, recurse)


class PackedWeight(Exact):
    """Calling it gives the float weight.

    Attributes:
        codes: a row for each index of the weight's first axis. Up to 4 bits, two share a byte, the first in its low
            half, and count from 0. Up to 8, they are signed bytes.
        zero_point: on that same footing; None where it is 0 for signed codes.
    """

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None

    def __init__(self, quantizer: WeightQuantizer, weight: Tensor) -> None:
        super().__init__()
        self.format, self.shape = quantizer.format, tuple(weight.shape)
        format, codes, zero_point = self.format, quantizer.codes(weight).flatten(1), quantizer.zero_point
        if format.exponent_bits:
            codes, dtype = codes.to(FLOAT8[format.exponent_bits]), torch.int8
        elif format.bits <= 4:
            shift, dtype = 8 * format.symmetric, torch.uint8
            low, high = in_blocks(codes + shift, 2).unbind(-1)
            codes, zero_point = (low + 16 * high).to(dtype), zero_point + shift
        else:
            dtype = torch.int8 if format.bits <= 8 else torch.int16
            shift = 0 if format.symmetric else torch.iinfo(dtype).min
            codes, zero_point = (codes + shift).to(dtype), zero_point + shift
        self.register_buffer("codes", codes.contiguous())
        self.register_buffer("scale", quantizer.scale.clone(memory_format=torch.contiguous_format))
        is_needed = not format.symmetric or codes.dtype == torch.uint8
        self.register_buffer("zero_point", zero_point.to(dtype).contiguous() if is_needed else None)

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def fits_int8_kernels(self) -> bool:
        format = self.format
        return format.symmetric and format.bits <= 8 and not (format.block or format.exponent_bits)

    def forward(self) -> Tensor:
        return dequantized(self.codes, self.shape, self.scale, self.zero_point, self.format.block or 0)

    def rows(self, indices: Tensor) -> Tensor:
        """Those of a table, without unpacking the others."""
        flat = indices.reshape(-1)
        codes = F.embedding(flat, self.codes.view(torch.uint8)).view(self.codes.dtype)
        scale, zero_point = (
            own if own is None or len(own) == 1 else own[flat] for own in (self.scale, self.zero_point)
        )
        assert scale is not None
        rows = dequantized(codes, (flat.shape[0], self.width), scale, zero_point, self.format.block or 0)
        return rows.reshape(*indices.shape, self.width)

    def equals(self, other: "PackedWeight") -> bool:
        pairs = zip(self.buffers(), other.buffers(), strict=True)
        return self.format == other.format and all(torch.equal(one, theirs) for one, theirs in pairs)

    def extra_repr(self) -> str:
        return f"{list(self.shape)}, {self.format}"


def one_to_a_byte(codes: Tensor, width: int) -> Tensor:
    if codes.dtype != torch.uint8:
        return codes
    return torch.stack([codes & 15, codes >> 4], -1).flatten(1)[:, :width]


def dequantized(codes: Tensor, shape: Sequence[int], scale: Tensor, zero_point: Tensor | None, block: int) -> Tensor:
    values = one_to_a_byte(codes, math.prod(shape[1:])).float().reshape(shape)
    if block:
        values, scale = (
            in_blocks(values, block) if shape[1] % block else values.unflatten(1, (-1, block)),
            scale[..., None],
        )
        zero_point = None if zero_point is None else zero_point[..., None]
    values = (values if zero_point is None else values.sub_(zero_point)).mul_(scale)
    return values.flatten(1)[:, : shape[1]] if block else values
