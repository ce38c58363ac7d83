"""The types of a format's scales. Each knows which scales there are, and how a file holds them."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class FloatScale:
    """Computed in float32. Those of a weight are stored in `dtype`."""

    dtype: torch.dtype
    is_continuous = True  # whether a scale may be tuned in fine steps

    def round_up(self, scales: Tensor) -> Tensor:
        """With the gradient of the identity."""
        return scales

    def stored(self, scales: Tensor) -> Tensor:
        """Rounded to `dtype`, unless they are too small or too large for that."""
        limits, largest = torch.finfo(self.dtype), scales.amax()
        fits = (largest >= limits.tiny) & (largest <= limits.max)
        return scales.to(self.dtype).float().clamp(min=limits.tiny * limits.eps).where(fits, scales)


class PowerOfTwoScale(FloatScale):
    is_continuous = False

    def round_up(self, scales: Tensor) -> Tensor:
        return scales.detach().log2().ceil().exp2() + (scales - scales.detach())
