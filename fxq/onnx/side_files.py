"""A float graph, with its quantization in annotations and in a file beside it.

Weights are stored as the floats that their codes stand for, so a toolchain that rounds to nearest finds the same codes.
"""

import json
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from fxq.errors import FxqError
from fxq.ir.graph import Graph
from fxq.ir.layers import Layer, unquantized
from fxq.ir.plan import Plan
from fxq.numerics.quantizers import ActivationQuantizer, DynamicQuantizer, StaticQuantizer, WeightQuantizer
from fxq.onnx.dialect import Dialect
from fxq.onnx.lowering import Lowering
from fxq.onnx.markers import Marker


@dataclass(frozen=True)
class _Grid:
    bits: int
    symmetric: bool
    scale: Tensor
    zero_point: Tensor
    rounding: str = "half_even"
    block: int | None = None

    @staticmethod
    def of(quantizer: StaticQuantizer) -> "_Grid":
        format = quantizer.format
        return _Grid(
            format.bits, format.symmetric, quantizer.scale, quantizer.zero_point, format.rounding, format.block
        )


def check_describable(graph: Graph) -> None:
    for module in graph.modules():
        is_dynamic = isinstance(module, DynamicQuantizer) and not module.format.block
        if is_dynamic or (isinstance(module, StaticQuantizer) and not module.format.element.is_uniform):
            raise FxqError("A side file holds only calibrated integer grids. Export this scheme with format='qdq'.")


class FloatLowering(Lowering):
    def __init__(self, graph: ir.Graph, plan: Plan[Dialect], opset: int) -> None:
        super().__init__(graph, plan, opset)
        self._grids: dict[ir.Value, _Grid] = {}
        self.layers: dict[ir.Node, Layer] = {}

    def annotate(self) -> None:
        """Call this after unused initializers are removed: these are such."""
        for value, grid in self._live_grids().items():
            scale = self._store("scale", grid.scale.squeeze(), name=str(value.name))
            self._annotate(
                value, scale, self._store("zero_point", grid.zero_point.squeeze(), ir.DataType.INT32, str(value.name))
            )

    def encodings(self) -> str:
        """Version 1.0.0 of the JSON that AIMET writes and QNN's converter reads."""
        grids = self._live_grids().items()
        document = {
            "version": "1.0.0",
            "activation_encodings": [_encoding(*pair) for pair in grids if not pair[0].is_initializer()],
            "param_encodings": [_encoding(*pair) for pair in grids if pair[0].is_initializer()],
        }
        return json.dumps(document, indent=1) + "\n"

    def _live_grids(self) -> dict[ir.Value, _Grid]:
        return {value: grid for value, grid in self._grids.items() if value.uses() or value.is_graph_output()}

    def _activation(self, marker: Marker, values: ir.Value) -> ir.Value:
        assert isinstance(marker.variable.quantizer, ActivationQuantizer)
        # A grid belongs to a tensor, not to an edge, so readers that want the float need a tensor of their format.
        is_shared = len(values.uses()) > 1 or values.is_graph_output() or values in self._grids
        if is_shared or self._marked.is_graph_output():
            values = self.node("Identity", values)
        self._grids[values] = _Grid.of(marker.variable.quantizer)
        return values

    def _operand(self, marker: Marker) -> ir.Value:
        quantizer, constant = marker.variable.quantizer, unquantized(marker.variable)
        assert isinstance(quantizer, WeightQuantizer)
        stored = self._store("float", quantizer(constant.value), name=constant.name)
        self._grids[stored] = _Grid.of(quantizer)
        return stored

    def _barrier(self, marker: Marker | None, values: ir.Value) -> ir.Value:
        return values

    def _weight(self, marker: Marker, *, transposed: bool = False) -> ir.Value:
        layer = marker.layer
        assert layer is not None and layer.weight_quantizer is not None
        weight = layer.weight_quantizer(layer.weight.value)
        layer.weight_quantizer.release()
        stored = self._store("float", weight.T if transposed else weight, name=layer.weight.name)
        self._grids[stored] = _Grid.of(layer.weight_quantizer)
        if marker.kind == "weight":
            self.layers |= dict.fromkeys(self._marked.consumers(), layer)
        return stored

    def _bias(self, marker: Marker, *, as_float: bool = False) -> ir.Value:
        stored = super()._bias(marker, as_float=True)
        if (quantizer := marker.layer and marker.layer.bias_quantizer) and quantizer.sources:
            self._grids[stored] = _Grid(quantizer.bits, True, quantizer.scale, torch.zeros_like(quantizer.scale))
        return stored

    def _conv(self, marker: Marker, values: ir.Value) -> ir.Value:
        result = super()._conv(marker, values)
        self.layers[result.producer()] = marker.layer  # type: ignore[index,assignment]
        return result

    def _linear(self, marker: Marker, values: ir.Value) -> ir.Value:
        layer = marker.layer
        assert layer is not None
        bias = [self._bias(marker)] if layer.bias_quantizer else []
        if len(layer.input.shape) == 2:
            result = product = self.node("Gemm", values, self._weight(marker), *bias, transB=1)
        else:
            product = self.node("MatMul", values, self._weight(marker, transposed=True))
            result = self.node("Add", product, *bias) if bias else product
        self.layers[product.producer()] = layer  # type: ignore[index]
        return result

    def _embedding(self, marker: Marker, indices: ir.Value) -> ir.Value:
        return self.node("Gather", self._weight(marker), indices)


def _encoding(value: ir.Value, grid: _Grid) -> dict[str, Any]:
    kind = "PER_BLOCK" if grid.block else "PER_CHANNEL" if grid.scale.numel() > 1 else "PER_TENSOR"
    # An offset is the lowest code less the zero point.
    offsets = -(grid.zero_point.flatten().long() + (2 ** (grid.bits - 1) if grid.symmetric else 0))
    entry: dict[str, Any] = {"name": value.name, "enc_type": kind, "dtype": "INT", "bw": grid.bits}
    entry |= {"is_sym": grid.symmetric, "scale": grid.scale.flatten().tolist(), "offset": offsets.tolist()}
    entry |= {"block_size": grid.block} if grid.block else {}
    return entry | ({} if grid.rounding == "half_even" else {"rounding": grid.rounding})
