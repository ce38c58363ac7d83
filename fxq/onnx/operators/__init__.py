"""Operators that PyTorch's exporter translates wrongly or not at all, written with those that it gets right.

Each module adds its corrections to `CORRECTIONS` as it is imported.
"""

# isort: off
from fxq.onnx.operators import complex_numbers  # first, since the others expect real tensors
from fxq.onnx.operators import convolution, elementwise, indexing, integers, ordering, pooling
from fxq.onnx.operators import recurrent, reductions, resizing, spectra
from fxq.onnx.operators.table import CORRECTIONS, corrected

# isort: on
__all__ = [
    "CORRECTIONS",
    "complex_numbers",
    "convolution",
    "corrected",
    "elementwise",
    "indexing",
    "integers",
    "ordering",
    "pooling",
    "recurrent",
    "reductions",
    "resizing",
    "spectra",
]
