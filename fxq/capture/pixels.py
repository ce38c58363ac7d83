"""Taking a camera's frames, uint8 with the channels last, in place of a model's normalized images."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fxq.capture.shallow import shallow_copy
from fxq.errors import FxqError

EXTENSION = "fxq.pixels"  # where a graph remembers the mean and the standard deviation
_WHITE = 255
_MOST_STRAY_SHARE = 0.01  # resizing in float overshoots at edges


@dataclass(frozen=True)
class Pixels:
    """The model's image, its first argument with four axes, is `(pixel / 255 - mean) / std` with the channels first."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @staticmethod
    def of(pair: Sequence[Any]) -> "Pixels":
        try:
            mean, std = (tuple(torch.as_tensor(values, dtype=torch.float64).flatten().tolist()) for values in pair)
            if mean and std and all(map(math.isfinite, mean + std)) and min(std) > 0:
                return Pixels(mean, std)
        except (TypeError, ValueError, RuntimeError):
            pass
        raise FxqError(
            f"pixels is a mean and a positive standard deviation, such as ([0.5] * 3, [0.25] * 3), not {pair!r}."
        )

    def before(self, model: nn.Module, dtype: torch.dtype) -> nn.Module:
        """A shallow copy of `model` that takes frames."""
        copied = shallow_copy(model)
        takes_images = copied.forward

        def normalized(frames: Tensor) -> Tensor:
            mean, std = self._vectors(frames)
            return ((frames.float() / _WHITE - mean) / std).permute(0, 3, 1, 2).to(dtype)

        @functools.wraps(takes_images)
        def forward(*args: Any, **kwargs: Any) -> Any:
            given = _with_image(dict(enumerate(args)) | kwargs, normalized)
            leading = [given.pop(index) for index in range(len(args))]
            return takes_images(*leading, **given)

        copied.forward = forward
        return copied

    def as_frames(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """A batch may hold frames, or images as the model takes them."""
        return _with_image(arguments, lambda image: self._frames(image) if image.is_floating_point() else image)

    def _frames(self, images: Tensor) -> Tensor:
        mean, std = self._vectors(moved := images.permute(0, 2, 3, 1))
        exact = ((moved.float() * std + mean) * _WHITE).round()
        if (exact != (frames := exact.clamp(0, _WHITE))).float().mean() > _MOST_STRAY_SHARE:
            raise FxqError(
                f"With this mean and standard deviation, a batch has pixels from {exact.amin():g} to {exact.amax():g}, "
                f"not 0 to {_WHITE}. Give pixels= the two that the images were normalized with."
            )
        return frames.to(torch.uint8).contiguous()

    def _vectors(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        if not {len(self.mean), len(self.std)} <= {1, int(frames.shape[-1])}:
            raise FxqError(
                f"pixels has {len(self.mean)} means and {len(self.std)} standard deviations, but the images have "
                f"{frames.shape[-1]} channels. Those of uint8 frames come last, and those of float images second."
            )
        return torch.tensor(self.mean, device=frames.device), torch.tensor(self.std, device=frames.device)


def _with_image(arguments: Mapping[Any, Any], convert: Callable[[Tensor], Tensor]) -> dict[Any, Any]:
    for key, value in arguments.items():
        if isinstance(value, Tensor) and value.dim() == 4:
            return {**arguments, key: convert(value)}
    raise FxqError("With pixels=, one of the model's arguments is a batch of images, with four axes. None here is.")
