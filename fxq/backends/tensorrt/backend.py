"""Its limits, and float16 for what is not quantized."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fxq.backends.tensorrt.kernels import FUSED_ATTENTION, is_fused
from fxq.errors import FxqError, SpeedWarning, some, warn
from fxq.execution.artifacts import Session
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, all_layers
from fxq.ir.views import Operation
from fxq.numerics.formats import Format
from fxq.onnx.backend import OnnxBackend
from fxq.planning.attention import IN_PARTS
from fxq.planning.backend import Schemes
from fxq.planning.kernels import Kernel
from fxq.planning.schemes import Scheme
from fxq.rewrite.pattern import Rule

_MOST_FLOAT8_TAPS, _FEWEST_FLOAT8_CHANNELS = 32, 16


def _is_odd_int4(layer: Layer, weights: Format) -> bool:
    """Its parser refuses 4 bits where the last axis, which is the outputs', has an odd size."""
    return weights.bits == 4 and layer.channels % 2 == 1


class TensorRt(OnnxBackend):
    def built_in_kernels(self) -> list[Kernel]:
        return [FUSED_ATTENTION, *super().built_in_kernels()]

    def rewrites(self, graph: Graph, schemes: Schemes) -> Sequence[Rule]:
        def check(op: Operation) -> str | None:
            format = scheme.activations if (scheme := schemes[op]) else None
            return None if format and is_fused(op["query"], op["value"], format) else "it would stay float"

        return [replace(IN_PARTS, check=check)]

    def _fit(self, layer: Layer, scheme: Scheme) -> Scheme | str:
        if isinstance(fitted := super()._fit(layer, scheme), str):
            return fitted
        if not fitted.weights.element.is_uniform and layer.kind in ("conv", "conv_transpose"):
            channels, taps = layer.weight.shape[:2], math.prod(layer.weight.shape[2:])
            if layer.groups > 1 or taps > _MOST_FLOAT8_TAPS or min(channels) < _FEWEST_FLOAT8_CHANNELS:
                return "FP8 has no fast kernel for groups, large filters or few channels"
        if _is_odd_int4(layer, fitted.weights):
            return replace(fitted, weights=replace(fitted.weights, bits=8, granularity="channel"))
        return fitted

    def adapt(self, graph: Graph, model: Any, path: Path, float_type: Any) -> None:
        """It computes in whatever type the file has."""
        from fxq.backends.tensorrt import float16  # importing the ONNX libraries takes seconds

        formats = {layer: quantizer.format for layer in all_layers(graph) if (quantizer := layer.weight_quantizer)}
        if odd := [layer.name for layer, format in formats.items() if _is_odd_int4(layer, format)]:
            raise FxqError(
                f"TensorRT reads no 4-bit weight with an odd number of outputs, as in {some(odd)}. Quantize again with "
                "target='tensorrt' or, in training, keep such a layer float with configure(path, enabled=False)."
            )
        if float_type != torch.float32 and (why := float16.rewrite(graph, model, path)):
            warn(f"{path.name} keeps float32, which is slower: {why}.", SpeedWarning)

    def is_as_built(self, model: Any) -> bool:
        from fxq.backends.tensorrt.session import is_narrowed

        return not is_narrowed(model.graph)

    def open(self, path: Path) -> Session:
        from fxq.backends.tensorrt.session import Float16Session

        return Float16Session(path)

    checking_session = open
