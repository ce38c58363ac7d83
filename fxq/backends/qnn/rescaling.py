"""Scales and biases with which a chip without float16 rescales a layer's sums rightly.

It rounds the factor between a sum and the output to 11 bits, but adds the zero point as if it had not. At 16 bits that
shifts each channel by up to 16 steps, which costs all-MiniLM-L6-v2 over 5 dB. And with a tiny factor, as in a pruned
channel, the zero point overflows. Neither remedy moves an output by more than the chip's own rounding would.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from fxq.onnx.onnx_model import save_model
from fxq.onnx.writing import ANNOTATION

_FACTOR_BITS = 11
_SMALLEST_FACTOR = 2.0**-20
_UNIT = 256


def fit_factors(graph: ir.Graph) -> None:
    for _, source, stored, node in _integer_layers(graph):
        factors = _factors(source, stored[0], node)
        fitted = np.maximum(factors, _SMALLEST_FACTOR)
        if _input(node, 2).dtype == ir.DataType.UINT16:
            fractions, exponents = np.frexp(fitted)
            fitted = np.ldexp(np.round(fractions * 2**_FACTOR_BITS), exponents - _FACTOR_BITS)
        for dequantizer in stored if (fitted != factors).any() else ():
            _rescale(graph, dequantizer, fitted / factors, requantize=bool((factors < _SMALLEST_FACTOR).any()))


def offset_biases(model: ir.Model, path: Path) -> None:
    """At 16 bits it counts a sum in units of 256, which shows in a channel whose input is quiet.

    The products are rounded down, the term of the input's zero point to the nearest, and the bias together with the
    output's zero point down again. Each bias is set so that the three come out nearest to the true sum.
    """
    graph, changed = model.graph, False
    for layer, source, stored, node in _integer_layers(graph):
        if len(stored) == 2 and _input(node, 2).dtype == ir.DataType.UINT16 and not is_strided_depthwise(layer):
            shift = -_array(source, 2) * _channel_sums(layer, _array(stored[0], 0)) / _UNIT
            offset = _array(node, 2) / _factors(source, stored[0], node)
            units = np.round((_array(stored[1], 0) + offset) / _UNIT + shift - np.floor(shift + 0.5) + 0.5)
            annotation = _input(stored[1], 0).meta[ANNOTATION]
            _replace(graph, stored[1], 0, np.round((units + 0.5) * _UNIT - offset))
            _input(stored[1], 0).meta[ANNOTATION], changed = annotation, True
    if changed:
        RemoveUnusedNodesPass()(model)
        save_model(model, path)


def _factors(source: ir.Node, weight: ir.Node, node: ir.Node) -> np.ndarray:
    return _array(source, 1) * _array(weight, 1) / _array(node, 1)


def _channel_sums(layer: ir.Node, codes: np.ndarray) -> np.ndarray:
    if layer.op_type == "ConvTranspose":  # each position meets other weights
        return np.zeros(())
    has_channels_first = layer.op_type == "Conv" or layer.attributes.get_int("transB", 0) == 1
    return codes.reshape(len(codes), -1).sum(1) if has_channels_first else codes.sum(-2)


def is_strided_depthwise(layer: ir.Node) -> bool:
    """These run on another unit of the chip, which sums exactly."""
    source = _input(layer, 1).producer() if layer.op_type == "Conv" else None
    shape = _input(source, 0).shape if source else None
    is_depthwise = shape is not None and shape[1] == 1 and layer.attributes.get_int("group", 1) > 1
    return is_depthwise and max(layer.attributes.get_ints("strides", [1])) > 1


def _integer_layers(graph: ir.Graph) -> Iterator[tuple[ir.Node, ir.Node, list[ir.Node], ir.Node]]:
    """Each with what dequantizes its input, and its weight and bias, and with what quantizes its output."""
    for layer in (node for node in graph if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")):
        operands, last = list(layer.inputs), layer
        if layer.op_type == "MatMul" and (addition := _sole_reader(layer, "Add")):
            operands, last = [*operands, addition.inputs[1]], addition
        quantizer_node, sources = (
            _sole_reader(last, "QuantizeLinear"),
            [value and value.producer() for value in operands],
        )
        dequantizers = [node for node in sources if node and node.op_type == "DequantizeLinear"]
        stored = [node for node in dequantizers if _input(node, 0).is_initializer()]
        if (
            quantizer_node
            and len(dequantizers) == len(sources)
            and stored
            and stored == dequantizers[1:]
            and not _array(stored[0], 2).any()
        ):
            yield layer, dequantizers[0], stored, quantizer_node


def _rescale(graph: ir.Graph, dequantizer: ir.Node, growth: np.ndarray, *, requantize: bool) -> None:
    _replace(graph, dequantizer, 1, _array(dequantizer, 1) * growth)
    if requantize:
        codes = np.moveaxis(_array(dequantizer, 0), axis := dequantizer.attributes.get_int("axis", 0), -1)
        _replace(graph, dequantizer, 0, np.moveaxis(np.round(codes / growth), -1, axis))
    codes_value, scale, zero_point = (_input(dequantizer, port) for port in range(3))
    codes_value.meta[ANNOTATION] = {"SCALE_TENSOR": scale.name, "ZERO_POINT_TENSOR": zero_point.name}


def _replace(graph: ir.Graph, node: ir.Node, port: int, values: np.ndarray) -> None:
    """With a tensor of its own, since another layer may share the old one."""
    old = _input(node, port)
    assert old.dtype is not None
    name = f"{old.name}.{len(graph.initializers)}"
    tensor = ir.Tensor(np.asarray(values).astype(old.dtype.numpy(), order="C"), old.dtype, name=name)
    graph.register_initializer(new := ir.val(name, old.dtype, tensor.shape, const_value=tensor))
    node.replace_input_with(port, new)


def _sole_reader(node: ir.Node, type: str) -> ir.Node | None:
    readers = node.outputs[0].consumers()
    return readers[0] if [reader.op_type for reader in readers] == [type] else None


def _input(node: ir.Node, port: int) -> ir.Value:
    value = node.inputs[port]
    assert value is not None
    return value


def _array(node: ir.Node, port: int) -> np.ndarray:
    return _input(node, port).const_value.numpy().astype(np.float64)  # type: ignore[union-attr]
