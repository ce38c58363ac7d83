"""Intel's OpenVINO, on the CPU."""

from fxq.backends.openvino.backend import OpenVino
from fxq.onnx.chip import Chip

_TARGET = Chip(
    "openvino",
    schemes=["w8a8", "w8"],
    bias_bits=None,
    integer_layers=["conv", "conv_transpose", "linear"],
    quantizes_skips=True,
    saturates_pairs=True,
    runtime="openvino",
)
BACKENDS = [OpenVino(_TARGET)]
