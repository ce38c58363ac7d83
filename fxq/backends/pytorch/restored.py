"""The user's weights, as they had them, read from the tensors of a converted graph."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxq.backends.pytorch import operators
from fxq.backends.pytorch.layers import Source
from fxq.backends.pytorch.packing import PackedWeight
from fxq.modules.fixed_types import FixedTypes
from fxq.modules.whereabouts import Piece, turned_back


class Rotation(FixedTypes):
    matrix: Tensor

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.register_buffer("matrix", matrix)


class RestoredPiece(FixedTypes):
    """`source` and `rotation` are no submodules, since others hold them. `floats` are what `source` has rounded.

    Attributes:
        centre, lost: the weight was rounded for inputs without a centre, which may dwarf them. So the rounding error
            along that direction is added back.
    """

    sources: Tensor | None
    row_factors: Tensor | None
    column_factors: Tensor | None
    centre: Tensor | None
    lost: Tensor | None

    def __init__(self, piece: Piece, source: Source, floats: Tensor, rotation: Rotation | None) -> None:
        super().__init__()
        self.shape, self.turned_axis, self._shared = piece.shape, piece.turned_axis, (source, rotation)
        centre = None if piece.centre is None else F.normalize(piece.centre.to(floats.device), dim=0)
        self.register_buffer("centre", centre)
        self.register_buffer("lost", None if centre is None else (floats - source.read()[source.rows]) @ centre)
        for name in ("sources", "row_factors", "column_factors"):
            vector = getattr(piece, name)
            self.register_buffer(name, None if vector is None else vector.to(floats.device, copy=True))

    @property
    def is_packed(self) -> bool:
        return isinstance(self._shared[0].read, PackedWeight)

    def forward(self) -> Tensor:
        (read, rows), rotation = self._shared
        values = read()[rows]
        values = values if self.lost is None or self.centre is None else values.addr(self.lost, self.centre)
        values = (turned_back(values, rotation.matrix, self.turned_axis) if rotation else values)[: self.shape[0]]
        if self.row_factors is not None and self.column_factors is not None:
            factors = self.row_factors.view(len(self.column_factors), -1, 1) * self.column_factors[:, None]
            values = values * factors.view(*values.shape[:2], *[1] * (values.dim() - 2))
        return values if self.sources is None else values.new_zeros(self.shape).index_add_(1, self.sources, values)

    def rows(self, indices: Tensor) -> Tensor:
        """Those of a table, without unpacking the others."""
        (read, _), rotation = self._shared
        values = read.rows(indices) if isinstance(read, PackedWeight) else read()[indices]
        values = turned_back(values, rotation.matrix, 1) if rotation else values
        if self.row_factors is None or self.column_factors is None:
            return values
        return values * self.row_factors[indices, None] * self.column_factors[0]

    def product(self, values: Tensor) -> Tensor:
        """With a packed matrix, on its kernel."""
        (weight, rows), rotation = self._shared
        assert isinstance(weight, PackedWeight)
        values = values.detach().float()
        values = values if self.sources is None else values[..., self.sources]
        values = values if self.column_factors is None else values * self.column_factors[0]
        values = values @ rotation.matrix if rotation and self.turned_axis == 1 else values
        stored = weight.codes, weight.scale, weight.zero_point, weight.format.block or 0
        result = operators.packed_linear(values, *stored)[..., rows]
        if self.lost is not None and self.centre is not None:
            result = result + (values @ self.centre)[..., None] * self.lost
        result = result @ rotation.matrix.T if rotation and self.turned_axis == 0 else result[..., : self.shape[0]]
        return result if self.row_factors is None else result * self.row_factors


class RestoredWeight(nn.Module):
    """Calling it gives the weight or, with indices, those rows of it."""

    def __init__(self, pieces: Sequence[RestoredPiece], *, is_transposed: bool) -> None:
        super().__init__()
        self.pieces: Any = nn.ModuleList(pieces)
        self.is_transposed = is_transposed

    @property
    def matrix(self) -> RestoredPiece | None:
        """Its one piece, if that is a matrix and the right way round."""
        is_plain = len(self.pieces) == 1 and not self.is_transposed and len(self.pieces[0].shape) == 2
        return self.pieces[0] if is_plain else None

    def forward(self, indices: Tensor | None = None) -> Tensor:
        if indices is not None and (table := self.matrix):
            return table.rows(indices)
        weight = functools.reduce(lambda *pair: torch.cat(pair), [piece() for piece in self.pieces])
        weight = weight.T if self.is_transposed else weight
        return weight if indices is None else weight[indices]
