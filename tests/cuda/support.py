"""What the CUDA tests share."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from scripts.benchmarks.launches import Counting, is_stand_in

__all__ = ["Counting", "needs_gpu", "needs_hardware", "on_gpu"]

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, or the stand-in")
needs_hardware = pytest.mark.skipif(is_stand_in(), reason="needs a real GPU")


def on_gpu(batches):
    return tree_map_only(torch.Tensor, torch.Tensor.cuda, batches)
