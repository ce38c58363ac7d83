"""Models that take a list of images and give a dict for each, as torchvision's detectors do."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fxq.capture.trial import Trial, keeping_random_state, tensors_within


def is_image_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and {item.dim() if torch.is_tensor(item) else 0 for item in value} == {3}


def is_single_image(model: nn.Module, value: Any) -> bool:
    """Whether it is a list of one, which stands for any list."""
    return is_image_list(value) and len(value) == 1 and works_image_by_image(model, value[0])


def works_image_by_image(model: nn.Module, image: Tensor) -> bool:
    """Whether an image gets the same dict alone as second in a list. Both have one size, or padding would differ."""
    try:
        with keeping_random_state(model):
            trial = Trial(model)
            if not _is_dict_for_each(alone := trial([image]), 1):
                return False
            together = trial([image.flip(-1), image])
    except torch.OutOfMemoryError:
        raise
    except Exception:  # the user's code may raise anything
        return False
    return _is_dict_for_each(together, 2) and all(map(_are_alike, *map(tensors_within, (alone[0], together[1]))))


def _is_dict_for_each(result: Any, images: int) -> bool:
    return isinstance(result, list) and len(result) == images and all(isinstance(item, Mapping) for item in result)


def _are_alike(one: Tensor, other: Tensor) -> bool:
    """Loosely, since another batch size rounds otherwise, and a near tie then trades one detection for another."""
    if not (one.is_floating_point() and one.numel() and other.numel()):
        return True
    return bool((one.mean() - other.mean()).abs() <= 0.1 * one.abs().mean())
