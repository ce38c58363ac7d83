"""What TensorRT's documentation asks for. It does not run here, so ONNX Runtime computes the files."""

import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto as Types
from torch import nn

import fxq
from tests.support import Lambda, SmallResNet, check_export, images, mlp, noise, run, sqnr
from tests.targets.rules import File

exhaustive = pytest.mark.exhaustive


def float_types(path):
    return {own.data_type for own in File(path).stored.values()} & {Types.FLOAT, Types.FLOAT16}


def test_what_is_not_quantized_is_float16(path):
    model, batches = SmallResNet(), images()
    quantized = fxq.quantize(model, batches, target="tensorrt", effort="fast")
    check_export(model, quantized, path, batches[0], least_db=30, nearer_db=3, optimize=False)
    assert float_types(path) == {Types.FLOAT16} and not fxq.verify(quantized, path, batches, samples=8).is_wrong
    quantized.export(path, float_type=torch.float32)
    assert float_types(path) == {Types.FLOAT}


def test_a_model_that_overflows_keeps_float32(path):
    model, batches = mlp(8, 8), [1e6 * x for x in noise(8, 8)]
    with pytest.warns(UserWarning, match="keeps float32"):
        fxq.quantize(model, batches, target="tensorrt", effort="fast").export(path)
    assert sqnr(model(batches[0]), run(path, batches[0], optimize=False)) > 30


def test_fp8_is_only_for_convolutions_that_have_a_kernel():
    shapes = [(3, 16, 1), (16, 16, 3), (16, 16, 3, 1, 1, 1, 16), (16, 16, 7, 1, 3), (16, 8, 1)]
    model = nn.Sequential(*(own for shape in shapes for own in (nn.Conv2d(*shape), nn.ReLU()))).eval()
    graph = fxq.quantize(model, images(), target="tensorrt", scheme="fp8", effort="fast").graph
    assert [op.module for op in graph.operations.values() if graph.plan.get(op) and graph.plan[op].kernel] == ["2"]


def test_an_odd_number_of_outputs_keeps_8_bits():
    model = Lambda(lambda m, x: m.b(torch.cat([m.odd(y := m.a(x).relu()), m.even(y)], 1)), a=mlp(8, 64), b=mlp(15, 4))
    model.odd, model.even = nn.Linear(64, 7), nn.Linear(64, 8)
    graph = fxq.quantize(model.eval(), noise(8, 8), target="tensorrt", scheme="w4", effort="fast").graph
    assert [graph.operations[f"{name}_linear"]["weight"].quantizer.format.bits for name in ("odd", "even")] == [8, 4]


@pytest.mark.parametrize(
    ("scheme", "head", "products"),
    [
        ("w8a8", 16, 2),
        *(pytest.param(*own, marks=exhaustive) for own in [("w8a8", 24, 0), ("fp8", 16, 0), ("fp8", 48, 2)]),
    ],
)
def test_attention_is_quantized_where_it_is_fused(scheme, head, products, path):
    def attend(m, x):
        return m.out(F.scaled_dot_product_attention(m.query(x), x, x, is_causal=True))

    model, batches = Lambda(attend, query=nn.Linear(head, head), out=nn.Linear(head, 4)), noise(2, 2, 8, head)
    quantized = fxq.quantize(model, batches, target="tensorrt", scheme=scheme, effort="fast")
    check_export(model, quantized, path, batches[0], nearer_db=3, optimize=False)
    file = File(path)
    operands = [[file.dequantizer(node, port) for port in (0, 1)] for node in file.nodes("MatMul")]
    assert sum(all(own and own.input[0] not in file.stored for own in pair) for pair in operands) == products
