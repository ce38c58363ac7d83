"""The types of a format's scales. Each knows which scales there are, and how a file holds them."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class FloatScale:
    """Computed in float32. Those of a weight are stored in `dtype`."""

    dtype: torch.dtype
    is_continuous = True  # whether a scale may be tuned in fine steps

    @property
    def largest(self) -> float:
        return torch.finfo(self.dtype).max

    def round(self, scales: Tensor) -> Tensor:
        """Positive `scales` to those that there are, with the gradient of the identity."""
        return scales if self.is_continuous else self._rounded(scales.detach()) + (scales - scales.detach())

    def stored(self, scales: Tensor) -> Tensor:
        """Rounded to `dtype`, unless they are too small or too large for that."""
        if self.dtype == torch.float32:
            return scales
        peak = scales.abs().amax()
        fits = (peak >= torch.finfo(self.dtype).tiny) & (peak <= self.largest)
        return _nearest(scales.abs(), self.dtype).copysign_(scales).where(fits, scales)

    def _rounded(self, scales: Tensor) -> Tensor:
        return scales


class PowerOfTwoScale(FloatScale):
    is_continuous = False

    def _rounded(self, scales: Tensor) -> Tensor:
        return scales.log2().ceil().exp2()


class NarrowScale(FloatScale):
    """Always one that `dtype` holds, and never zero."""

    is_continuous = False

    def stored(self, scales: Tensor) -> Tensor:
        return scales

    def _rounded(self, scales: Tensor) -> Tensor:
        return _nearest(scales, self.dtype)


class SharedExponent(NarrowScale):
    """As MXFP4's runtimes choose it: the least power of two that leaves a block's peak below 7, which rounds to 6."""

    def _rounded(self, scales: Tensor) -> Tensor:
        mantissa, exponent = torch.frexp(scales)
        return (exponent - (mantissa < 7 / 12).int()).clamp_(-127, 127).to(scales.dtype).exp2_()


SCALE_TYPES = {
    "float32": FloatScale(torch.float32),
    "float16": NarrowScale(torch.float16),
    "bfloat16": NarrowScale(torch.bfloat16),
    "e4m3": NarrowScale(torch.float8_e4m3fn),
    "e8m0": SharedExponent(torch.float8_e8m0fnu),
}


def _nearest(scales: Tensor, dtype: torch.dtype) -> Tensor:
    limits = torch.finfo(dtype)
    return scales.clamp(limits.tiny * limits.eps, limits.max).to(dtype).to(scales.dtype)
