"""Qualcomm's NPU, through ONNX Runtime's QNN provider. A whole network runs on integers, and shapes are fixed."""

from dataclasses import replace

from fxq.backends.qnn.backend import IntegerNpu, Npu
from fxq.ir.operators import AVERAGE_POOLS
from fxq.onnx.chip import Chip

_TARGET = Chip(
    "qnn",
    schemes=["w4a8", "w4a16", "w8a8", "w8a16"],
    kernel_bits=16,
    layers=["conv", "conv_transpose", "linear", "matmul", "embedding"],
    integer_layers=["conv", "conv_transpose", "linear", "matmul"],
    requantizing_layers=["conv", "conv_transpose", "linear", "matmul"],
    integer_operators=[
        "add",
        "sub",
        "mul",
        "cat",
        *AVERAGE_POOLS,
        "sigmoid",
        "tanh",
        "leaky_relu",
        "hardswish",
        "gelu",
    ],
    fixed_ranges={"sigmoid": (0.0, 1.0), "tanh": (-1.0, 1.0)},
    static_graph=True,
    runtime="qnn",
)
BACKENDS = [Npu(_TARGET), IntegerNpu(replace(_TARGET, name="qnn-int", runtime="qnn-int"))]
