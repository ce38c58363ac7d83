"""Intel's OpenVINO, on the CPU."""

from fxq.backends.openvino.backend import OpenVino
from fxq.ir.operators import AVERAGE_POOLS
from fxq.onnx.chip import Chip

_TARGET = Chip(
    "openvino",
    schemes=["w8a8", "w8"],
    bias_bits=None,
    integer_layers=["conv", "conv_transpose", "linear"],
    integer_operators=AVERAGE_POOLS,
    quantizes_skips=True,
    saturates_pairs=True,
    runtime="openvino",
)
BACKENDS = [OpenVino(_TARGET)]
