"""Expanding markers into QuantizeLinear, DequantizeLinear and integer tensors."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from fxq.errors import FxqError
from fxq.ir.layers import Layer, layers_of, unquantized
from fxq.ir.plan import Plan
from fxq.ir.views import Variable
from fxq.numerics.formats import Format
from fxq.numerics.pairs import kernel_rows
from fxq.numerics.quantizers import ActivationQuantizer, WeightQuantizer
from fxq.onnx.dialect import Dialect
from fxq.onnx.markers import DOMAIN, Marker, kernel_of, storing_kernel
from fxq.onnx.writing import NodeWriter


class Lowering(NodeWriter):
    def __init__(self, graph: ir.Graph, plan: Plan[Dialect], opset: int) -> None:
        super().__init__(graph, keeps_codes_apart=plan.backend.ties_grids_to_names)
        self.plan, self.runtime, self.opset = plan, plan.backend, opset

    def run(self, markers: Sequence[Marker]) -> None:
        for node in [node for node in self.graph if node.domain == DOMAIN]:
            marker = markers[node.attributes["index"].as_int()]
            self._marked, self._name = node.outputs[0], marker.variable.name
            self._replace(node, getattr(self, f"_{marker.kind}")(marker, *node.inputs))
        self.graph.opset_imports.pop(DOMAIN, None)

    def constant(self, value: Any) -> ir.Value:
        if isinstance(value, Variable) and (node := value.producer) and node.quantizer:
            layer = next(layer for op in node.children for layer in layers_of(op))
            is_weight = value.quantizer is layer.weight_quantizer
            return (
                self._weight(Marker("weight", value, layer)) if is_weight else self._bias(Marker("bias", value, layer))
            )
        tensor = torch.as_tensor(value.value if isinstance(value, Variable) else value)
        return self._store("constant", tensor, ir.DataType.from_numpy(tensor.detach().numpy().dtype))

    def _kernel(self, marker: Marker, *inputs: ir.Value) -> ir.Value:
        root = marker.variable.producer
        kernel = root and kernel_of(root, self.plan)
        assert kernel and kernel.write
        if not isinstance(result := kernel.write(self, root, *inputs), ir.Value):
            raise FxqError(f"The kernel {kernel.name!r} wrote {result!r}. Make it return what `writer.node` gave.")
        return result

    def _activation(self, marker: Marker, values: ir.Value) -> ir.Value:
        quantizer = (marker.grid or marker.variable).quantizer
        if not isinstance(quantizer, ActivationQuantizer):
            return self.node("DequantizeLinear", *self._outputs("DynamicQuantizeLinear", [values], count=3))
        format, stored = quantizer.format, self.runtime.stored_format(quantizer.format)
        dtype = _container(stored, packed=False)
        scale = self._store("scale", quantizer.scale)
        zero_point = self._store("zero_point", quantizer.zero_point - format.lowest + stored.lowest, dtype)
        if values.dtype == ir.DataType.UINT8:  # an image's bytes are their own codes
            return self._dequantize(values, scale, zero_point)
        # A runtime may delete a ReLU before a float format, and merge two grids in a row into a third.
        if not format.element.is_uniform or self._may_merge(values, scale, dtype):
            values = self._barrier(None, values)
        if 8 < format.bits < 16:  # runtimes have no Clip for 16-bit integers
            ends = ((end - quantizer.zero_point) * quantizer.scale for end in (format.lowest, format.highest))
            values = self.node("Clip", values, *(self._store("end", end) for end in ends))
            values = self._barrier(None, values)
        codes = self.node("QuantizeLinear", values, scale, zero_point)
        if format.bits < 8:
            self._annotate(codes, scale, zero_point)
            ends = (torch.tensor(end) for end in (stored.lowest, stored.highest))
            codes = self.node("Clip", codes, *(self._store("end", end, dtype) for end in ends))
        return self._dequantize(codes, scale, zero_point)

    def _may_merge(self, values: ir.Value, scale: ir.Value, dtype: ir.DataType) -> bool:
        source = values.producer()
        if not (source and source.op_type == "DequantizeLinear" and source.inputs[1] is not scale):
            return False
        return not self.runtime._prefers_integers or source.inputs[2].dtype == dtype  # type: ignore[union-attr]

    def _operand(self, marker: Marker) -> ir.Value:
        quantizer, constant = marker.variable.quantizer, unquantized(marker.variable)
        assert isinstance(quantizer, WeightQuantizer)
        dtype, name = _container(quantizer.format, packed=False), marker.variable.name
        return self._dequantize(
            self._store("codes", quantizer.codes(constant.value), dtype, name),
            self._store("scale", quantizer.scale.reshape(()), name=name),
            self._store("zero_point", quantizer.zero_point.reshape(()), dtype, name),
        )

    def _barrier(self, marker: Marker | None, values: ir.Value) -> ir.Value:
        return self.node(self.runtime.barrier, values) if self.runtime.barrier else values

    def _weight(self, marker: Marker, *, transposed: bool = False) -> ir.Value:
        layer = marker.layer
        assert layer is not None and layer.weight_quantizer is not None
        format, choice = layer.weight_quantizer.format, self.plan[layer.op]
        is_folded = self.runtime.folds_casts and layer.kind != "embedding"  # a table would swell in memory
        dtype = _container(format, packed=self.opset >= 21 and (self.runtime._packs_weights or not choice.kernel))
        if choice.kernel and choice.saturates and not layer.weight_quantizer.paired:
            dtype = ir.DataType.UINT8  # kernels for two unsigned operands are slower, but never saturate
        codes, scale, zero_point = self._weight_tensors(layer, dtype, transposed)
        axis = 1 if format.block else layer.weight_axis
        axis = 1 - axis if transposed else axis
        self._annotate(codes, scale, zero_point)
        if is_folded and not choice.kernel:
            return self._folded(codes, scale, zero_point, format, axis, 2 if transposed else len(layer.weight.shape))
        if self.runtime.folds_casts and choice.kernel and dtype.bitwidth == 4:  # its integer kernels take only bytes
            codes, zero_point = (self.node("Cast", t, to=_container(format, packed=False)) for t in (codes, zero_point))
        attrs: dict[str, Any] = {} if format.granularity == "tensor" else {"axis": axis}
        attrs |= {"block_size": format.block} if format.block else {}
        weight = self.node("DequantizeLinear", codes, scale, zero_point, **attrs)
        return weight if choice.kernel or layer.kind == "recurrent" else self._barrier(None, weight)

    def _folded(
        self, codes: ir.Value, scale: ir.Value, zero_point: ir.Value, format: Format, axis: int, rank: int
    ) -> ir.Value:
        """DequantizeLinear spelled out. The runtime folds this at load, but would run that at each call."""

        def broadcast(values: ir.Value) -> ir.Value:
            if format.block:
                blocks = torch.arange(codes.shape[axis]) // format.block  # type: ignore[index,arg-type]
                return self.node("Gather", values, self._store("blocks", blocks, "INT32"), axis=axis)
            shape = torch.tensor([-1 if index == axis else 1 for index in range(rank)])
            return self.node("Reshape", values, self._store("shape", shape, "INT64"))

        weight = self._as_float(codes)
        if not format.symmetric:
            weight = self.node("Sub", weight, broadcast(self._as_float(zero_point)))
        return self.node("Mul", weight, broadcast(scale))

    def _is_float(self, layer: Layer) -> bool:
        return self.runtime.folds_casts and not self.plan[layer.op].kernel

    def _guarded(self, layer: Layer, values: ir.Value) -> ir.Value:
        """Straight after a DequantizeLinear, the runtime would quantize a folded weight again."""
        return self._barrier(None, values) if self._is_float(layer) and layer.input.quantizer else values

    def _as_float(self, codes: ir.Value) -> ir.Value:
        return self.node("Cast", codes, to=ir.DataType.FLOAT)

    def _weight_tensors(
        self, layer: Layer, dtype: ir.DataType, transposed: bool
    ) -> tuple[ir.Value, ir.Value, ir.Value]:
        quantizer, name = layer.weight_quantizer, layer.weight.name
        assert quantizer is not None
        holder = torch.int16 if quantizer.format.element.integer_bits <= 8 else torch.float32
        codes, zero_point = quantizer.codes(layer.weight.value, holder), quantizer.zero_point
        if quantizer.format.symmetric and dtype == ir.DataType.UINT8:
            codes, zero_point = codes.add_(128), zero_point + 128
        if not transposed:
            stored = self._store("codes", codes, dtype, name)
        elif dtype.bitwidth == 8 and dtype.is_integer() and (table := self._find(codes, dtype)):
            stored = self.node("Transpose", table)  # a tied table stands once in the file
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
        if as_float or quantizer.sources is None or self._is_float(layer):
            return self._store("float", quantizer(bias), name=name)
        scale = quantizer.scale.squeeze() if quantizer.sources[1].format.granularity == "tensor" else quantizer.scale
        codes = self._store("codes", quantizer.codes(bias), ir.DataType.INT32, name)
        zero_point = self._store("zero_point", torch.zeros_like(scale), ir.DataType.INT32, name)
        return self._dequantize(codes, self._store("scale", scale, name=name), zero_point, axis=0)

    def _conv(self, marker: Marker, values: ir.Value) -> ir.Value:
        layer = marker.layer
        assert layer is not None
        taps, strides, pads, dilations = map(list, zip(*layer.windows, strict=True))
        stored = [self._weight(marker), *([self._bias(marker)] if layer.bias else [])]
        attrs: dict[str, Any] = {"kernel_shape": taps, "strides": strides, "pads": pads * 2, "dilations": dilations}
        return self.node("Conv", self._guarded(layer, values), *stored, **attrs, group=layer.groups)

    def _linear(self, marker: Marker, values: ir.Value) -> ir.Value:
        layer = marker.layer
        assert layer is not None and layer.weight_quantizer is not None
        values = self._guarded(layer, values)
        if layer.kind == "linear" and len(layer.input.shape) == 2 and getattr(layer.bias_quantizer, "sources", None):
            return self.node("Gemm", values, self._weight(marker, transposed=True), self._bias(marker))
        kernel = storing_kernel(layer.op, self.plan)
        if (product := kernel.write_product(self, layer, values) if kernel else None) is None:
            product = self.node("MatMul", values, self._weight(marker, transposed=True))
        if not layer.bias_quantizer:
            return product
        product.type, product.shape = self._marked.type, self._marked.shape
        return self.node("Add", product, self._bias(marker, as_float=self.runtime.takes_float_bias(values.shape)))

    def _embedding(self, marker: Marker, indices: ir.Value) -> ir.Value:
        """Rows are gathered first and scaled after. DequantizeLinear would expand the whole table on every call."""
        layer = marker.layer
        assert layer is not None and layer.weight_quantizer is not None
        format, kernel = layer.weight_quantizer.format, storing_kernel(layer.op, self.plan)
        if kernel and (rows := kernel.write_rows(self, layer, indices)) is not None:
            return rows
        if format.block or not 8 <= format.element.integer_bits <= 16:
            return self.node("Gather", self._weight(marker), indices)
        # A table that is tied to a packed layer stands once in the file.
        kernels = ((reader, storing_kernel(reader.op, self.plan)) for reader in layer.tied if format.bits == 8)
        packed = (kernel.write_codes(self, layer, reader) for reader, kernel in kernels if kernel)
        shared = next((codes for codes in packed if codes is not None), None)
        dtype = _container(format, packed=False) if shared is None else ir.DataType.UINT8
        codes, scale, zero_point = self._weight_tensors(layer, dtype, transposed=False)
        codes = codes if shared is None else shared
        self._annotate(codes, scale, None if dtype.is_signed() else zero_point)

        def for_rows(grid: ir.Value) -> ir.Value:
            if format.granularity == "tensor":
                return grid
            last_axis = self._store("axes", torch.tensor([-1]), ir.DataType.INT64)
            return self.node("Unsqueeze", self.node("Gather", grid, indices), last_axis)

        rows = self._as_float(self.node("Gather", codes, indices))
        rows = rows if dtype.is_signed() else self.node("Sub", rows, self._as_float(for_rows(zero_point)))
        return self.node("Mul", rows, for_rows(scale))

    def _dequantize(self, codes: ir.Value, scale: ir.Value, zero_point: ir.Value, /, **attrs: Any) -> ir.Value:
        self._annotate(codes, scale, zero_point)
        return self.node("DequantizeLinear", codes, scale, zero_point, **attrs)


def _container(format: Format, *, packed: bool) -> ir.DataType:
    return ir.DataType[format.element.onnx_type(packed=packed)]
