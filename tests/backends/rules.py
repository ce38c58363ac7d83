"""What each runtime's documentation asks of a file. These read the file alone, and nothing of fxq."""

import numpy as np
import onnx
from onnx import TensorProto as Types
from onnx import numpy_helper

LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


class File:
    def __init__(self, path):
        self.graph = onnx.load(path).graph
        self.stored = {tensor.name: tensor for tensor in self.graph.initializer}
        self.producers = {name: node for node in self.graph.node for name in node.output}
        self.quantizers, self.dequantizers = self.nodes("QuantizeLinear"), self.nodes("DequantizeLinear")

    def nodes(self, *types):
        return [node for node in self.graph.node if node.op_type in types]

    def array(self, name):
        return numpy_helper.to_array(self.stored[name]).astype(np.float64)

    def code_type(self, node):
        return self.stored[node.input[2]].data_type

    def dequantizer(self, node, port):
        """The calibrated one that feeds `node` at `port`, if there is one."""
        producer = self.producers.get(node.input[port]) if port < len(node.input) else None
        return producer if producer in self.dequantizers and producer.input[1] in self.stored else None

    def weights(self, *types):
        """Of the layers that have an input quantized too."""
        found = (self.dequantizer(node, 1) for node in self.nodes(*types) if self.dequantizer(node, 0))
        return [node for node in found if node and node.input[0] in self.stored]


def attributes(node):
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def every_runtime(file):
    assert all(file.array(node.input[1]).size == 1 for node in file.quantizers)
    for node in (node for node in file.dequantizers if node.input[1] in file.stored):
        scale = file.array(node.input[1])
        assert (scale > 0).all() and (scale.size == 1 or "axis" in attributes(node))
    for layer in file.nodes("Conv", "Gemm"):
        if bias := file.dequantizer(layer, 2):
            scales = [file.array(file.dequantizer(layer, port).input[1]) for port in range(3)]
            assert file.code_type(bias) == Types.INT32 and not file.array(bias.input[2]).any()
            np.testing.assert_allclose(scales[2], scales[0] * scales[1], rtol=1e-6)


def onnxruntime(file):
    assert not {file.code_type(node) for node in file.quantizers} & {Types.INT8, Types.INT4, Types.UINT4}
    assert all(attributes(node).get("axis", 0) == 0 for node in file.weights("Conv"))


def onnxruntime_avx2(file):
    onnxruntime(file)
    assert all(abs(file.array(node.input[0])).max() <= 64 for node in file.weights(*LAYERS))


def openvino(file):
    assert not any(attributes(node).keys() & {"block_size", "output_dtype"} for node in file.quantizers)
    assert {file.code_type(node) for node in file.quantizers} <= {Types.INT8, Types.UINT8}


def tensorrt(file):
    assert not file.nodes("DynamicQuantizeLinear")
    for node in file.dequantizers:
        assert file.code_type(node) in (Types.INT8, Types.FLOAT8E4M3FN, Types.INT4)
        assert not file.array(node.input[2]).any()
        if file.code_type(node) == Types.INT4:
            readers = {reader.op_type for reader in file.graph.node if node.output[0] in reader.input}
            assert attributes(node)["block_size"] in (64, 128) and readers <= {"MatMul", "Gemm"}


def qnn(file):
    assert not file.nodes("If", "Loop")
    assert all(size.dim_value for value in file.graph.input for size in value.type.tensor_type.shape.dim)
    assert {file.code_type(node) for node in file.quantizers} <= {Types.UINT8, Types.UINT16}
    for layer in file.nodes("ConvTranspose"):
        assert attributes(layer).get("group", 1) == 1 or file.array(file.dequantizer(layer, 1).input[1]).size == 1
    for node in (node for node in file.quantizers if file.code_type(node) == Types.UINT16):
        source = file.producers.get(node.input[0], node)
        grid = {"Sigmoid": [2**-16, 0], "Tanh": [2**-15, 32768]}.get(source.op_type)
        if grid and file.dequantizer(source, 0):
            assert [file.array(name) for name in node.input[1:]] == grid


qnn_int = qnn


def ncnn(file):
    assert not file.dequantizers


def power_of_two(file):
    for node in file.dequantizers:
        assert (np.log2(file.array(node.input[1])) % 1 == 0).all() and not file.array(node.input[2]).any()


def standard(file):
    assert not any(node.domain for node in file.graph.node)


def check(target, path):
    onnx.checker.check_model(path, full_check=True)
    every_runtime(file := File(path))
    globals()["standard" if target == "onnx" else target.removesuffix("-vnni").replace("-", "_")](file)
