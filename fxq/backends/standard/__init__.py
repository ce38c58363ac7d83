"""Targets that follow ONNX to the letter, and have no runtime of their own."""

from fxq.ir.operators import AVERAGE_POOLS
from fxq.numerics.formats import Format
from fxq.onnx.backend import OnnxBackend
from fxq.onnx.chip import Chip

_ANY_RUNTIME = Chip(
    "onnx",
    schemes=None,
    requantizing_layers=["conv"],
    integer_operators=["add", "cat", *AVERAGE_POOLS],
    saturates_pairs=True,
)
# Fixed-point hardware, on which rescaling is a shift.
_POWER_OF_TWO = Chip(
    "power-of-two",
    schemes=["w4a4", "w4a8", "w8a8", "w8a16", "w16a16"],
    weights=Format(symmetric=True, power_of_two=True),
    activations=Format(symmetric=True, power_of_two=True),
    kernel_bits=16,
    integer_layers=["conv", "conv_transpose", "linear", "matmul"],
    requantizing_layers=["conv", "conv_transpose", "linear", "matmul"],
    integer_operators=["add", "mul", "cat", *AVERAGE_POOLS],
    shared_scale_operators=["cat"],
)
BACKENDS = [OnnxBackend(_ANY_RUNTIME), OnnxBackend(_POWER_OF_TWO)]
