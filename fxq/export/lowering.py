"""Expanding markers into QuantizeLinear, DequantizeLinear and integer tensors."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from fxq.export import kernels, packing
from fxq.export.markers import DOMAIN, Marker
from fxq.ir.layers import Layer, layers_of
from fxq.numerics.formats import Format
from fxq.numerics.pairs import kernel_rows
from fxq.numerics.quantizers import ActivationQuantizer, in_blocks
from fxq.targets.target import Target

_ANNOTATION = "quant_parameter_tensor_names"  # where onnx_ir keeps a value's quantization_annotation


class Lowering:
    def __init__(self, graph: ir.Graph, target: Target, opset: int) -> None:
        self.graph, self.target, self.opset = graph, target, opset
        self._stored: dict[tuple[Any, ...], ir.Value] = {}

    def run(self, markers: Sequence[Marker]) -> None:
        for node in list(self.graph):
            if node.domain == DOMAIN:
                self._expand(node, markers[node.attributes["index"].as_int()])
        self.graph.opset_imports.pop(DOMAIN, None)

    def _expand(self, node: ir.Node, marker: Marker) -> None:
        self._node, self._name = node, marker.variable.name
        result = getattr(self, f"_{marker.kind}")(marker, *node.inputs)
        if not result.is_initializer() and result not in node.inputs:
            result.type, result.shape = node.outputs[0].type, node.outputs[0].shape
        node.outputs[0].replace_all_uses_with(result, replace_graph_outputs=True)
        self.graph.remove(node, safe=True)

    def _activation(self, marker: Marker, values: ir.Value) -> ir.Value:
        quantizer = (marker.grid or marker.variable).quantizer
        if not isinstance(quantizer, ActivationQuantizer):
            return self._emit(
                "DequantizeLinear", *self._emit_node("DynamicQuantizeLinear", [values], outputs=3).outputs
            )
        format, is_for_ort = quantizer.format, self.target.runtime == "onnxruntime"
        # On x86, ONNX Runtime leaves float whatever shares a signed activation.
        stored = Format(format.bits) if is_for_ort and not format.exponent_bits else format
        dtype = _container(stored, packed=False)
        scale = self._store("scale", quantizer.scale)
        zero_point = self._store("zero_point", quantizer.zero_point - format.lowest + stored.lowest, dtype)
        if format.exponent_bits:  # or ONNX Runtime would delete a ReLU before it
            values = self._barrier(None, values)
        if 8 < format.bits < 16:  # ONNX Runtime has no Clip for 16-bit integers
            ends = ((end - quantizer.zero_point) * quantizer.scale for end in (format.lowest, format.highest))
            values = self._emit("Clip", values, *(self._store("end", end) for end in ends))
            values = self._barrier(None, values)
        codes = self._emit("QuantizeLinear", values, scale, zero_point)
        if format.bits < 8:
            annotate(codes, scale, zero_point)
            ends = (torch.tensor(end) for end in (stored.lowest, stored.highest))
            codes = self._emit("Clip", codes, *(self._store("end", end, dtype) for end in ends))
        return self._dequantize(codes, scale, zero_point)

    def _barrier(self, marker: Marker | None, values: ir.Value) -> ir.Value:
        """An identity that ONNX Runtime does not see through, so that it fuses nothing across it."""
        return self._emit("Sum", values) if self.target.runtime == "onnxruntime" else values

    def _weight(self, marker: Marker, *, transposed: bool = False) -> ir.Value:
        layer = marker.layer
        assert layer is not None and layer.weight_quantizer is not None
        format, kernel = layer.weight_quantizer.format, kernels.kernel_of(layer, self.target)
        dtype = _container(format, packed=kernel != "integer" and self.opset >= 21)
        dtype = ir.DataType.UINT8 if kernels.needs_unsigned_weight(layer, self.target) else dtype
        tensors = self._weight_tensors(layer, dtype, transposed)
        axis = 1 if format.block else layer.weight_axis
        attrs = {} if format.granularity == "tensor" else {"axis": 1 - axis if transposed else axis}
        weight = self._dequantize(*tensors, **attrs, **({"block_size": format.block} if format.block else {}))
        # Left to itself, the runtime would pick a kernel that rounds the input once more, or that fails.
        return self._barrier(None, weight) if kernel == "float" and layer.kind != "recurrent" else weight

    def _weight_tensors(
        self, layer: Layer, dtype: ir.DataType, transposed: bool
    ) -> tuple[ir.Value, ir.Value, ir.Value]:
        quantizer, name = layer.weight_quantizer, layer.weight.name
        assert quantizer is not None
        codes, zero_point = quantizer.codes(layer.weight.value), quantizer.zero_point
        if quantizer.format.symmetric and dtype == ir.DataType.UINT8:
            codes, zero_point = codes + 128, zero_point + 128
        if not transposed:
            stored = self._store("codes", codes, dtype, name)
        elif dtype.bitwidth == 8 and dtype.is_integer() and (table := self._stored.get(_key(_array(codes, dtype)))):
            stored = self._emit("Transpose", table)  # a tied table stands once in the file
        else:
            stored = self._store("codes", kernel_rows(codes).T, dtype, name)

        def compact(grid: Tensor) -> Tensor:
            if quantizer.format.block:
                return grid.T if transposed else grid
            return grid.reshape(() if quantizer.format.granularity == "tensor" else (-1,))

        scale = self._store("scale", compact(quantizer.scale), name=name)
        return stored, scale, self._store("zero_point", compact(zero_point), dtype, name)

    def _bias(self, marker: Marker, *, as_float: bool = False) -> ir.Value:
        layer = marker.layer
        assert layer is not None and layer.bias is not None and layer.bias_quantizer is not None
        quantizer, bias, name = layer.bias_quantizer, layer.bias.value, layer.bias.name
        if as_float or quantizer.sources is None:
            return self._store("float", quantizer(bias), name=name)
        scale = quantizer.scale.squeeze() if quantizer.sources[1].format.granularity == "tensor" else quantizer.scale
        codes = self._store("codes", quantizer.codes(bias), ir.DataType.INT32, name)
        zero_point = self._store("zero_point", torch.zeros_like(scale), ir.DataType.INT32, name)
        return self._dequantize(codes, self._store("scale", scale, name=name), zero_point, axis=0)

    def _linear(self, marker: Marker, values: ir.Value) -> ir.Value:
        layer = marker.layer
        assert layer is not None and layer.weight_quantizer is not None
        if block := kernels.packed_block(layer):
            product = self._packed_product(layer, values, block)
        elif layer.kind == "linear" and len(layer.input.shape) == 2 and getattr(layer.bias_quantizer, "sources", None):
            return self._emit("Gemm", values, self._weight(marker, transposed=True), self._bias(marker))
        else:
            product = self._emit("MatMul", values, self._weight(marker, transposed=True))
        if not layer.bias_quantizer:
            return product
        # With static shapes the runtime turns this pair into a Gemm, whose integer kernel needs an integer bias.
        as_float = self.target.runtime == "onnxruntime" and values.shape is not None and values.shape.is_dynamic()
        product.type, product.shape = self._node.outputs[0].type, self._node.outputs[0].shape
        return self._emit("Add", product, self._bias(marker, as_float=as_float))

    def _packed_product(self, layer: Layer, values: ir.Value, block: int) -> ir.Value:
        """Named outright, since the runtime would not find this kernel for a weight that is shared or tied."""
        quantizer, name, (rows, inputs) = layer.weight_quantizer, layer.weight.name, layer.weight.shape
        assert quantizer is not None
        format, grid_shape = quantizer.format, (rows, math.ceil(inputs / block))
        codes = self._packed_codes(layer, block)
        # Stored for each block: unoptimized, the kernel gives wrong numbers for scales that a node computes.
        grid = [self._store("scale", quantizer.scale.expand(grid_shape), name=name)]
        if not format.symmetric:
            zero_points = packing.packed(quantizer.zero_point.expand(grid_shape), format)
            grid.append(self._store("zero_point", zero_points, ir.DataType.UINT8, name))
        annotate(codes, *grid)
        self.graph.opset_imports[packing.DOMAIN] = 1
        attrs = {"K": inputs, "N": rows, "bits": packing.stored_bits(format), "block_size": block}
        # Level 4 rounds the input to int8, as simulated.
        product = self._emit("MatMulNBits", values, codes, *grid, **attrs, accuracy_level=4)
        product.producer().domain = packing.DOMAIN  # type: ignore[union-attr]
        return product

    def _packed_codes(self, layer: Layer, block: int) -> ir.Value:
        quantizer = layer.weight_quantizer
        assert quantizer is not None
        blocks = packing.packed(in_blocks(quantizer.codes(layer.weight.value), block), quantizer.format)
        return self._store("codes", blocks, ir.DataType.UINT8, layer.weight.name)

    def _embedding(self, marker: Marker, indices: ir.Value) -> ir.Value:
        """Rows are gathered first and scaled after. DequantizeLinear would expand the whole table on every call."""
        layer = marker.layer
        assert layer is not None and layer.weight_quantizer is not None
        format = layer.weight_quantizer.format
        if format.block or format.bits < 8 or format.exponent_bits:
            return self._emit("Gather", self._weight(marker), indices)
        readers = (own for site in layer.weight.consumers for op in site.children for own in layers_of(op))
        # A table that is tied to a packed layer stands once in the file.
        block = next(filter(None, map(kernels.packed_block, readers)), None) if format.bits == 8 else None
        dtype = ir.DataType.UINT8 if block else _container(format, packed=False)
        codes, scale, zero_point = self._weight_tensors(layer, dtype, transposed=False)
        codes = self._unpacked(layer, block) if block else codes
        annotate(codes, scale, zero_point)

        def as_float(values: ir.Value) -> ir.Value:
            return self._emit("Cast", values, to=ir.DataType.FLOAT)

        def for_rows(grid: ir.Value) -> ir.Value:
            if format.granularity == "tensor":
                return grid
            last_axis = self._store("axes", torch.tensor([-1]), ir.DataType.INT64)
            return self._emit("Unsqueeze", self._emit("Gather", grid, indices), last_axis)

        rows = as_float(self._emit("Gather", codes, indices))
        rows = rows if dtype.is_signed() else self._emit("Sub", rows, as_float(for_rows(zero_point)))
        return self._emit("Mul", rows, for_rows(scale))

    def _unpacked(self, layer: Layer, block: int) -> ir.Value:
        """The matrix of unsigned 8-bit codes that `_packed_codes` holds."""
        rows, inputs = layer.weight.shape
        shape, start, end = (
            self._store("sizes", torch.tensor(sizes), ir.DataType.INT64)
            for sizes in ([rows, -1], [0, 0], [rows, inputs])
        )
        padded = self._emit("Reshape", self._packed_codes(layer, block), shape)
        return self._emit("Slice", padded, start, end) if inputs % block else padded

    def _dequantize(self, codes: ir.Value, scale: ir.Value, zero_point: ir.Value, /, **attrs: int) -> ir.Value:
        annotate(codes, scale, zero_point)
        return self._emit("DequantizeLinear", codes, scale, zero_point, **attrs)

    def _emit(self, type: str, *inputs: ir.Value | None, **attrs: Any) -> ir.Value:
        return self._emit_node(type, inputs, **attrs).outputs[0]

    def _emit_node(self, type: str, inputs: Sequence[ir.Value | None], outputs: int = 1, **attrs: Any) -> ir.Node:
        node = ir.node(type, inputs, attrs, num_outputs=outputs, name=f"{self._name}/{type}")
        for output in node.outputs:
            output.name = node.name
        self.graph.insert_before(self._node, node)
        return node

    def _store(self, role: str, tensor: Tensor, dtype: ir.DataType = ir.DataType.FLOAT, name: str = "") -> ir.Value:
        """An initializer. Equal ones are one, so that shared weights stay shared."""
        array, name = _array(tensor, dtype), f"{name or self._name}.{role}"
        if (key := _key(array)) not in self._stored:
            while name in self.graph.initializers:
                name += "_"
            self._stored[key] = ir.val(name, dtype, array.shape, const_value=ir.Tensor(array, dtype, name=name))
            self.graph.register_initializer(self._stored[key])
        return self._stored[key]


def _container(format: Format, *, packed: bool) -> ir.DataType:
    """Integer kernels take narrow values only when they are stored in 8 bits."""
    if format.exponent_bits:
        return ir.DataType.FLOAT8E4M3FN if format.exponent_bits == 4 else ir.DataType.FLOAT8E5M2
    bits = 4 if packed and format.bits <= 4 else 8 if format.bits <= 8 else 16
    return ir.DataType[f"{'' if format.symmetric else 'U'}INT{bits}"]


def _array(tensor: Tensor, dtype: ir.DataType) -> np.ndarray:
    return tensor.detach().numpy().astype(dtype.numpy(), order="C")


def _key(array: np.ndarray) -> tuple[Any, ...]:
    return array.dtype, array.shape, hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest()


def annotate(codes: ir.Value, scale: ir.Value, zero_point: ir.Value | None = None) -> None:
    codes.meta[_ANNOTATION] = {"SCALE_TENSOR": scale.name}
    if zero_point is not None:
        codes.meta[_ANNOTATION]["ZERO_POINT_TENSOR"] = zero_point.name
