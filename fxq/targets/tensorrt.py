"""NVIDIA's TensorRT. It takes no zero points and no integer bias, and finds the output's scale by itself."""

from fxq.numerics.formats import Format
from fxq.targets.target import Target

TENSORRT = Target(
    "tensorrt",
    schemes=["w8a8", "fp8", "w4"],
    activations=Format(symmetric=True),
    blocked_weights=Format(symmetric=True, granularity=64),
    ragged_blocks=False,
    bias_bits=None,
    layers=["conv", "conv_transpose", "linear", "matmul"],
    integer_layers=["conv", "conv_transpose", "linear", "matmul"],
    quantizes_skips=True,
)
