"""Qualcomm's NPU, through ONNX Runtime's QNN provider. A whole network runs on integers, and shapes are fixed."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fxq.ir.layers import Layer
from fxq.ir.operators import AVERAGE_POOLS
from fxq.ir.views import Operation, Variable, passes_scale
from fxq.numerics.formats import Format
from fxq.planning.kernels import Kernel
from fxq.planning.schemes import Scheme
from fxq.planning.size_only import size_only_operations
from fxq.rewrite.pattern import Rule
from fxq.targets.qnn import forms, kernels, simulator
from fxq.targets.runtime import RUNTIMES, Runtime
from fxq.targets.sessions import Session
from fxq.targets.target import Target

_SNAPDRAGON_888, _SNAPDRAGON_8_GEN_3 = 30, 57  # QNN's numbers for them
_ON_INDICES = frozenset({
    "__and__", "__or__", "add", "bitwise_and", "bitwise_not", "bitwise_or", "cat", "clamp", "cumsum", "eq", "expand",
    "expand_as", "gather", "ge", "gt", "index_select", "le", "logical_and", "logical_not", "logical_or", "lt",
    "mul", "ne", "sub", "sum", "to", "where",
})  # fmt: skip


class _Npu(Runtime):
    title = "Qualcomm's simulator of the NPU"
    prefers_integers = packs_weights = ties_grids_to_names = True
    barrier = "Clip"
    exact_db = 45.0  # it rescales with about 11 bits, and interpolates curves from a table

    def __init__(self, chip: int, *, has_float: bool) -> None:
        self._chip, self.has_float = chip, has_float

    @property
    def status(self) -> str:
        return "run on Qualcomm's simulator, not on a device"

    def kernels(self, target: Target, listed: Sequence[Kernel]) -> list[Kernel]:
        return kernels.kernels(target, listed, has_float=self.has_float)

    def respellings(self, target: Target, scheme: Scheme) -> Sequence[Rule]:
        return forms.FORMS if self.has_float else (*forms.FORMS, *forms.FORMS_WITHOUT_FLOAT)

    def for_training(self, target: Target) -> Target:
        """Checkpoints hold one scale for a matrix, and none for what float16 can compute."""
        matrices = (*target.per_tensor_layers, "linear", "matmul", "embedding")
        return replace(target, runtime="other", per_tensor_layers=matrices) if self.has_float else target

    def weight_format(self, layer: Layer, format: Format) -> Format:
        """With a scale for each channel, a grouped transposed convolution does not compile."""
        return replace(format, granularity="tensor") if layer.kind == "conv_transpose" and layer.groups > 1 else format

    def takes_indices(self, op: Operation) -> bool:
        if op.type == "index":
            return all(own.is_constant or own.producer in size_only_operations(op.graph) for own in op.inputs[1:])  # type: ignore[arg-type]
        return op.type in _ON_INDICES or passes_scale(op)

    def guarded_inputs(self, op: Operation) -> list[Variable]:
        """Between two quantizers it would run a float operator on integers, as badly as it may, or on the CPU."""
        is_float = not (op._choice.kernel or passes_scale(op)) and op.output.dtype.is_floating_point
        ends_in_quantizer = any(child.quantizer or child.type in ("relu", "clamp") for child in op.children)
        return op.inputs if is_float and ends_in_quantizer else []

    def polish(self, graph: Any) -> None:
        from fxq.targets.qnn import faults, rescaling  # importing the ONNX libraries takes seconds

        faults.steer_clear(graph)
        if not self.has_float:
            rescaling.fit_factors(graph)

    def compensate(self, graph: Any) -> bool:
        from fxq.targets.qnn import rescaling

        return not self.has_float and rescaling.offset_biases(graph)

    def at_hand(self) -> Runtime:
        return self if simulator.is_installed() else RUNTIMES["other"]

    def _session(self, path: Path) -> Session:
        return simulator.Simulator(path, self._chip)


RUNTIMES["qnn"] = _Npu(_SNAPDRAGON_8_GEN_3, has_float=True)
RUNTIMES["qnn-int"] = _Npu(_SNAPDRAGON_888, has_float=False)
QNN = Target(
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
QNN_INT = replace(QNN, name="qnn-int", runtime="qnn-int")
