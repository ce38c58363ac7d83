"""A weight as its integers."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq.modules.fixed_types import FixedTypes
from fxq.numerics.elements import one_to_a_byte
from fxq.numerics.quantizers import WeightQuantizer, in_blocks


class PackedWeight(FixedTypes):
    """Calling it gives the float weight.

    Attributes:
        codes: a row for each index of the weight's first axis, as the format's element packs it.
        zero_point: on that same footing; None where it is 0 for signed codes.
    """

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None

    def __init__(self, quantizer: WeightQuantizer, weight: Tensor) -> None:
        super().__init__()
        self.format, self.shape = quantizer.format, tuple(weight.shape)
        codes, zero_point = self.format.element.pack(quantizer.codes(weight).flatten(1), quantizer.zero_point)
        self.register_buffer("codes", codes.contiguous())
        self.register_buffer("scale", quantizer.scale.clone(memory_format=torch.contiguous_format))
        self.register_buffer("zero_point", None if zero_point is None else zero_point.contiguous())

    def forward(self) -> Tensor:
        return dequantized(self.codes, self.shape, self.scale, self.zero_point, self.format.block or 0)

    def rows(self, indices: Tensor) -> Tensor:
        """Those of a table, without unpacking the others."""
        flat = indices.reshape(-1)
        codes = F.embedding(flat, self.codes.view(torch.uint8)).view(self.codes.dtype)
        scale, zero_point = (
            part if part is None or len(part) == 1 else part[flat] for part in (self.scale, self.zero_point)
        )
        assert scale is not None
        rows = dequantized(codes, (flat.shape[0], self.shape[1]), scale, zero_point, self.format.block or 0)
        return rows.reshape(*indices.shape, self.shape[1])

    def equals(self, other: "PackedWeight") -> bool:
        return self.format == other.format and all(map(torch.equal, self.buffers(), other.buffers()))

    def extra_repr(self) -> str:
        return f"{list(self.shape)}, {self.format}"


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
