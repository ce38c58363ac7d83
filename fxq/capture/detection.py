"""torchvision's `batched_nms` takes shortcuts by the number of boxes, which a trace does not know."""

import sys
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

_MODULE, _SHORTCUT = "torchvision.ops.boxes", "_batched_nms_coordinate_trick"


def picks_nms_for_many_boxes(frame: FrameType) -> bool:
    """Whether it is asking to suppress class by class, which is faster but keeps the same boxes."""
    return frame.f_code.co_name == "batched_nms" and frame.f_globals.get("__name__") == _MODULE


def nms_without_shortcut() -> AbstractContextManager[object]:
    boxes: Any = sys.modules.get(_MODULE)

    def with_classes_apart(corners: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
        extent = torch.cat([corners.flatten(), corners.new_zeros(1)]).max() + 1  # also where there are no boxes
        return boxes.nms(corners + (classes.to(corners.dtype) * extent).unsqueeze(1), scores, threshold)

    return patch.object(boxes, _SHORTCUT, with_classes_apart) if hasattr(boxes, _SHORTCUT) else nullcontext()
