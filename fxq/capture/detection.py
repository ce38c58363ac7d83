"""Functions of torchvision's detectors that fix a size or loop over boxes, in forms that hold for any image."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq._support.internals import example_of
from fxq.capture.symbolic import least, length, shadowing

_BOXES, _POOLERS = "torchvision.ops.boxes", "torchvision.ops.poolers"
_DETECTION = "torchvision.models.detection"


@contextmanager
def traceable_torchvision() -> Iterator[None]:
    if _DETECTION not in sys.modules:
        yield
        return
    boxes, poolers, detection = (sys.modules[name] for name in (_BOXES, _POOLERS, _DETECTION))
    with ExitStack() as stack:
        for module, name, function in ((poolers, "len", length), (detection.transform, "min", least)):
            stack.enter_context(shadowing(vars(module), name, function))
        for owner, name, replacement in (
            (boxes, "_batched_nms_coordinate_trick", _nms_by_class),
            (poolers, "_setup_scales", _pyramid_scales),
            (detection._utils.BoxCoder, "decode", _decode),
            (detection.transform.GeneralizedRCNNTransform, "batch_images", _padded_batch),
            (detection.transform, "paste_masks_in_image", _pasted_masks),
        ):
            if hasattr(owner, name):
                stack.enter_context(patch.object(owner, name, replacement))
        yield


def picks_nms_for_many_boxes(frame: FrameType) -> bool:
    """Whether it is asking to suppress class by class, which is faster but keeps the same boxes."""
    return frame.f_code.co_name == "batched_nms" and frame.f_globals.get("__name__") == _BOXES


def _nms_by_class(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    """Each class is moved to a place of its own."""
    extent = torch.cat([boxes.flatten(), boxes.new_zeros(1)]).max() + 1  # also where there are no boxes
    return sys.modules[_BOXES].nms(boxes + (classes.to(boxes.dtype) * extent).unsqueeze(1), scores, threshold)


def _pyramid_scales(features: Sequence[Tensor], sizes: Sequence[Sequence[int]], *canonical: int) -> tuple[Any, Any]:
    """From the example's size, as the pooler itself keeps those of its first call."""
    height = max(example_of(size[0]) for size in sizes)
    levels = [round(math.log2(height / example_of(feature.shape[-2]))) for feature in features]
    return [2.0**-level for level in levels], sys.modules[_POOLERS].LevelMapper(levels[0], levels[-1], *canonical)


def _decode(coder: Any, offsets: Tensor, boxes: Sequence[Tensor]) -> Tensor:
    return coder.decode_single(offsets.flatten(1), torch.cat(list(boxes))).unflatten(1, (-1, 4))


def _padded_batch(_: Any, images: Sequence[Tensor], size_divisible: int = 32) -> Tensor:
    longest = (max(image.shape[axis] for image in images) for axis in (1, 2))
    height, width = ((size + size_divisible - 1) // size_divisible * size_divisible for size in longest)
    return torch.stack([F.pad(image, (0, width - image.shape[2], 0, height - image.shape[1])) for image in images])


def _pasted_masks(masks: Tensor, boxes: Tensor, size: Sequence[int], padding: int = 1) -> Tensor:
    """Stretch each mask over its box, bilinearly, in an image of zeros."""
    growth = (masks.shape[-1] + 2 * padding) / masks.shape[-1]
    centres, halves = (boxes[:, 2:] + boxes[:, :2]) * 0.5, (boxes[:, 2:] - boxes[:, :2]) * 0.5 * growth
    firsts, lasts = (centres - halves).trunc(), (centres + halves).trunc()
    masks = F.pad(masks, (padding,) * 4)
    for axis, column in ((-1, 0), (-2, 1)):
        masks = _stretched(masks, axis, firsts[:, column, None], lasts[:, column, None], size[axis])
    return masks


def _stretched(masks: Tensor, axis: int, first: Tensor, last: Tensor, count: int) -> Tensor:
    """Along one axis, from the pixel `first` to the pixel `last` of `count`."""
    masks = masks.transpose(axis, -1)
    pixels, width = torch.arange(count, device=masks.device).to(masks.dtype), masks.shape[-1]
    sources = ((pixels - first + 0.5) * (width / (last - first + 1).clamp(min=1)) - 0.5).clamp(0, width - 1)
    sources, is_inside = sources[:, None, None], ((pixels >= first) & (pixels <= last))[:, None, None]
    left, right = (
        masks.gather(-1, place.long().expand(*masks.shape[:-1], count)) for place in (sources.floor(), sources.ceil())
    )
    return torch.where(is_inside, left + (right - left) * (sources - sources.floor()), 0.0).transpose(axis, -1)
