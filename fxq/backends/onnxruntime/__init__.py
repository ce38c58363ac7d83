"""ONNX Runtime, on the CPU."""

from dataclasses import replace

from fxq.backends.onnxruntime.backend import OnnxRuntime
from fxq.ir.operators import AVERAGE_POOLS
from fxq.onnx.chip import Chip

_TARGET = Chip(
    "onnxruntime",
    schemes=None,
    requantizing_layers=["conv"],
    integer_operators=["add", "mul", "cat", *AVERAGE_POOLS, "sigmoid", "leaky_relu"],
    saturates_pairs=True,
    runtime="onnxruntime",
)
BACKENDS = [
    OnnxRuntime(_TARGET),
    # Unlike the limit on pairs, 7 bits are safe in whatever order a kernel sums.
    OnnxRuntime(replace(_TARGET, name="onnxruntime-avx2", saturates_pairs=False, widest_weights=7)),
    OnnxRuntime(replace(_TARGET, name="onnxruntime-vnni", saturates_pairs=False)),
]
