"""Tencent's ncnn. It reads a float graph, and a table of symmetric scales for the inputs and weights of layers."""

from fxq.numerics.formats import Format
from fxq.targets.target import Target

NCNN = Target(
    "ncnn",
    activations=Format(symmetric=True, rounding="half_away_from_zero"),
    bias_bits=None,
    layers=["conv", "linear"],
    per_tensor_layers=["grouped_conv"],
    file_format="ncnn",
)
