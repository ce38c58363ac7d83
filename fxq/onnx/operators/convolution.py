"""Convolutions."""

from typing import Any

import torch
from torch import Tensor

from fxq.onnx.operators.table import corrects


@corrects("conv3d")
def _conv3d(
    values: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor | None:
    """In place of a missing bias, the exporter makes zeros of the wrong shape."""
    if bias is not None:
        return None
    is_batched = values.dim() == 5
    batch = values if is_batched else values.unsqueeze(0)
    result = torch.convolution(batch, weight, None, stride, padding, dilation, False, [0, 0, 0], groups)
    return result if is_batched else result.squeeze(0)
