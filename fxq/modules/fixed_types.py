"""A module whose tensors no cast changes."""

from collections.abc import Callable
from typing import Self

from torch import Tensor, nn


class FixedTypes(nn.Module):
    """Its buffers follow the model between devices, but keep their types. A scale in 16 bits would be another."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def moved(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(moved, recurse)
