"""NVIDIA's TensorRT. It takes no zero points and no integer bias, and finds the output's scale by itself.

All here follows its documentation. None of it has run on TensorRT.
"""

from fxq.backends.tensorrt.backend import TensorRt
from fxq.numerics.formats import Format
from fxq.onnx.chip import Chip

_TARGET = Chip(
    "tensorrt",
    schemes=["w8a8", "fp8", "w4"],
    activations=Format(symmetric=True),
    blocked_weights=Format(symmetric=True, granularity=64),
    ragged_blocks=False,
    bias_bits=None,
    layers=["conv", "conv_transpose", "linear", "matmul"],
    integer_layers=["conv", "conv_transpose", "linear", "matmul"],
    quantizes_skips=True,
    runtime="tensorrt",
)
BACKENDS = [TensorRt(_TARGET)]
