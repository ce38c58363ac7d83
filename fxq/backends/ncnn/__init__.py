"""Tencent's ncnn. Its int8 layers round their own input, with a symmetric scale, and write floats."""

from fxq.backends.ncnn.backend import Ncnn
from fxq.numerics.formats import Format
from fxq.onnx.chip import Chip

__all__ = ["BACKENDS", "Ncnn"]

_TARGET = Chip(
    "ncnn",
    activations=Format(symmetric=True, rounding="half_away_from_zero"),
    bias_bits=None,
    layers=["conv", "linear"],
    per_tensor_layers=["grouped_conv"],
    file_format="ncnn",
    runtime="ncnn",
)
BACKENDS = [Ncnn(_TARGET)]
