"""Qualcomm's NPU, through ONNX Runtime's QNN provider. Every kernel writes integers, and shapes are fixed."""

from fxq.ir.operators import AVERAGE_POOLS
from fxq.targets.target import Target

QNN = Target(
    "qnn",
    schemes=["w8a8", "w8a16"],
    kernel_bits=16,
    layers=["conv", "conv_transpose", "linear", "matmul", "embedding"],
    integer_layers=["conv", "conv_transpose", "linear", "matmul"],
    requantizing_layers=["conv", "conv_transpose", "linear", "matmul"],
    per_tensor_layers=["linear", "matmul", "embedding"],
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
)
