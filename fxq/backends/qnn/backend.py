"""The two kinds of chip: with float16, and without."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fxq.backends.qnn import decompositions, kernels, simulator
from fxq.execution.artifacts import Session
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer
from fxq.ir.views import Operation, Variable, passes_scale
from fxq.onnx.backend import OnnxBackend
from fxq.planning.backend import Schemes
from fxq.planning.kernels import Kernel
from fxq.planning.schemes import Scheme
from fxq.rewrite.pattern import Rule

_SNAPDRAGON_888, _SNAPDRAGON_8_GEN_3 = 30, 57  # QNN's numbers for them


class Npu(OnnxBackend):
    chip = _SNAPDRAGON_8_GEN_3
    ties_grids_to_names = _packs_weights = True
    barrier = "Clip"
    _status = "run on Qualcomm's simulator, not on a device"

    def built_in_kernels(self) -> list[Kernel]:
        return kernels.with_float(self.target)

    def rewrites(self, graph: Graph, schemes: Schemes) -> Sequence[Rule]:
        return decompositions.RULES

    def _fit(self, layer: Layer, scheme: Scheme) -> Scheme | str:
        """With a scale for each channel, a grouped transposed convolution does not compile."""
        fitted = super()._fit(layer, scheme)
        if isinstance(fitted, Scheme) and layer.kind == "conv_transpose" and layer.groups > 1:
            return replace(fitted, weights=replace(fitted.weights, granularity="tensor"))
        return fitted

    def guarded_inputs(self, op: Operation) -> list[Variable]:
        """Between two quantizers it would run a float operator on integers, as badly as it may, or on the CPU."""
        is_float = not (op._choice.kernel or passes_scale(op)) and op.output.dtype.is_floating_point
        ends_in_quantizer = any(child.quantizer or child.type in ("relu", "clamp") for child in op.children)
        return op.inputs if is_float and ends_in_quantizer else []

    def steer_clear(self, graph: Any) -> None:
        from fxq.backends.qnn import faults  # importing the ONNX libraries takes seconds

        faults.steer_clear(graph)

    def open(self, path: Path) -> Session:
        return simulator.Simulator(path, self.chip) if simulator.is_installed() else super().open(path)


class IntegerNpu(Npu):
    """An older or smaller one, without float16."""

    chip = _SNAPDRAGON_888

    def built_in_kernels(self) -> list[Kernel]:
        return kernels.without_float(self.target)

    def rewrites(self, graph: Graph, schemes: Schemes) -> Sequence[Rule]:
        return (*decompositions.RULES, *decompositions.RULES_WITHOUT_FLOAT)

    def steer_clear(self, graph: Any) -> None:
        from fxq.backends.qnn import rescaling

        super().steer_clear(graph)
        rescaling.fit_factors(graph)

    def adapt(self, graph: Graph, model: Any, path: Path, float_type: Any) -> None:
        from fxq.backends.qnn import rescaling

        rescaling.offset_biases(model, path)

    def is_as_built(self, model: Any) -> bool:
        return not any(value.dtype.name == "UINT16" for value in model.graph.initializers.values())
