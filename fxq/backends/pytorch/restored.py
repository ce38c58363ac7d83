"""The user's weights, as they had them, read from the tensors of a converted graph."""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxq.backends.pytorch import operators
from fxq.backends.pytorch.layers import Source
from fxq.backends.pytorch.packing import PackedWeight
from fxq.modules.fixed_types import FixedTypes
from fxq.modules.hollowing import Piece, turned_back


class Rotation(FixedTypes):
    matrix: Tensor

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.register_buffer("matrix", matrix)


class RestoredPiece(FixedTypes):
    """`source` and `rotation` are no submodules, since others hold them."""

    row_factors: Tensor | None
    column_factors: Tensor | None

    def __init__(self, piece: Piece, source: Source, rotation: Rotation | None) -> None:
        super().__init__()
        self.shape, self.turned_axis = piece.shape, piece.turned_axis
        self._shared = source, rotation
        for name in ("row_factors", "column_factors"):
            self.register_buffer(name, None if (factors := getattr(piece, name)) is None else factors.clone())

    @property
    def is_packed(self) -> bool:
        return isinstance(self._shared[0].read, PackedWeight)

    def forward(self, indices: Tensor | None = None) -> Tensor:
        """With `indices`, only those rows of a table."""
        (read, rows), rotation = self._shared
        if indices is None:
            values = read()[rows]
        else:
            values = read.rows(indices) if isinstance(read, PackedWeight) else read()[indices]
        if rotation:
            values = turned_back(values, rotation.matrix, self.turned_axis)
        if indices is None:
            values = values[tuple(slice(size) for size in self.shape)]
        if self.row_factors is None or self.column_factors is None:
            return values
        if indices is not None:
            return values * self.row_factors[indices, None] * self.column_factors[0]
        groups = len(self.column_factors)
        factors = self.row_factors.view(groups, -1, 1) * self.column_factors[:, None]
        return values * factors.view(*self.shape[:2], *[1] * (len(self.shape) - 2))

    def product(self, values: Tensor) -> Tensor:
        """With a packed matrix, on its kernel."""
        (weight, rows), rotation = self._shared
        assert isinstance(weight, PackedWeight)
        values = values.detach().float()
        values = values if self.column_factors is None else values * self.column_factors[0]
        values = values @ rotation.matrix if rotation and self.turned_axis == 1 else values
        values = F.pad(values, (0, weight.shape[1] - self.shape[1]))
        stored = weight.codes, weight.scale, weight.zero_point, weight.format.block or 0
        result = operators.packed_linear(values, *stored)[..., rows]
        result = result @ rotation.matrix.T if rotation and self.turned_axis == 0 else result[..., : self.shape[0]]
        return result if self.row_factors is None else result * self.row_factors


class RestoredWeight(nn.Module):
    def __init__(self, pieces: Sequence[RestoredPiece], *, is_transposed: bool) -> None:
        super().__init__()
        self.pieces, self.is_transposed = nn.ModuleList(pieces), is_transposed

    @property
    def is_plain(self) -> bool:
        """Whether it is one matrix, the right way round."""
        return len(self.pieces) == 1 and not self.is_transposed and len(self.pieces[0].shape) == 2  # type: ignore[arg-type]

    def forward(self, indices: Tensor | None = None) -> Tensor:
        if indices is not None and self.is_plain and self.pieces[0].turned_axis != 0:
            return self.pieces[0](indices)
        weight = functools.reduce(lambda *pair: torch.cat(pair), [piece() for piece in self.pieces])
        weight = weight.T if self.is_transposed else weight
        return weight if indices is None else weight[indices]
