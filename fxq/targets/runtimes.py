"""The built-in targets."""

from dataclasses import replace

from fxq.errors import check_choice
from fxq.numerics.formats import Format
from fxq.targets.target import Target

_POOLS = ("avg_pool2d", "adaptive_avg_pool2d")

ONNXRUNTIME = Target(
    "onnxruntime",
    schemes=None,
    requantizing_layers=["conv"],
    integer_operators=["add", "mul", "cat", *_POOLS, "sigmoid", "leaky_relu"],
    saturates_pairs=True,
    runtime="onnxruntime",
)
# Unlike the limit on pairs, 7 bits are safe in whatever order a kernel sums.
ONNXRUNTIME_AVX2 = replace(ONNXRUNTIME, name="onnxruntime-avx2", saturates_pairs=False, widest_weights=7)
ONNXRUNTIME_VNNI = replace(ONNXRUNTIME, name="onnxruntime-vnni", saturates_pairs=False)

OPENVINO = Target(
    "openvino",
    schemes=["w8a8", "w8"],
    bias_bits=None,
    integer_layers=["conv", "conv_transpose", "linear"],
    integer_operators=_POOLS,
    quantizes_skips=True,
    saturates_pairs=True,
    runtime="openvino",
)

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

QNN = Target(
    "qnn",
    schemes=["w8a8", "w8a16"],
    kernel_bits=16,
    layers=["conv", "conv_transpose", "linear", "matmul", "embedding"],
    integer_layers=["conv", "conv_transpose", "linear", "matmul"],
    requantizing_layers=["conv", "conv_transpose", "linear", "matmul"],
    per_tensor_layers=["linear", "matmul", "embedding"],
    integer_operators=["add", "sub", "mul", "cat", *_POOLS, "sigmoid", "tanh", "leaky_relu", "hardswish", "gelu"],
    fixed_ranges={"sigmoid": (0.0, 1.0), "tanh": (-1.0, 1.0)},
    static_graph=True,
)

NCNN = Target(
    "ncnn",
    activations=Format(symmetric=True, rounding="half_away_from_zero"),
    bias_bits=None,
    layers=["conv", "linear"],
    per_tensor_layers=["grouped_conv"],
    file_format="ncnn",
)

POWER_OF_TWO = Target(
    "power-of-two",
    schemes=["w4a4", "w4a8", "w8a8", "w8a16", "w16a16"],
    weights=Format(symmetric=True, power_of_two=True),
    activations=Format(symmetric=True, power_of_two=True),
    kernel_bits=16,
    integer_layers=["conv", "conv_transpose", "linear", "matmul"],
    requantizing_layers=["conv", "conv_transpose", "linear", "matmul"],
    integer_operators=["add", "mul", "cat", *_POOLS],
    shared_scale_operators=["cat"],
)

TARGETS = {
    target.name: target
    for target in (ONNXRUNTIME, ONNXRUNTIME_AVX2, ONNXRUNTIME_VNNI, OPENVINO, TENSORRT, QNN, NCNN, POWER_OF_TWO)
}


def target_from(choice: str | Target) -> Target:
    if isinstance(choice, Target):
        return choice
    check_choice("target", choice, TARGETS)
    return TARGETS[choice]
