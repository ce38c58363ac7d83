"""What TensorRT's documentation asks for. It does not run here, so ONNX Runtime computes the files."""

import math

import onnx
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto as Types
from onnx.reference import ReferenceEvaluator
from torch import nn

import fxq
from fxq.backends.tensorrt import float16
from tests.backends.rules import File
from tests.support import UNREFINED, Lambda, SmallResNet, images, mlp, noise, sqnr

exhaustive = pytest.mark.exhaustive


def float_types(path):
    return {own.data_type for own in File(path).stored.values()} & {Types.FLOAT, Types.FLOAT16}


def test_what_is_not_quantized_is_float16(path):
    model, batches = SmallResNet(), images()
    quantized = fxq.quantize(model, batches, target="tensorrt", effort="fast")
    check_in_float16(model, quantized, path, batches[0], least_db=30)
    assert float_types(path) == {Types.FLOAT16} and not fxq.verify(quantized, path, batches, samples=8).is_wrong
    quantized.export(path, float_type=torch.float32)
    assert float_types(path) == {Types.FLOAT}


def in_true_float16(path, *inputs):
    """ONNX Runtime's CPU would compute float16 nodes in float32."""
    evaluator = ReferenceEvaluator(str(path))
    batches = {name: tensor.numpy() for name, tensor in zip(evaluator.input_names, inputs, strict=True)}
    return torch.from_numpy(evaluator.run(None, batches)[0])


def check_in_float16(model, quantized, path, x, least_db=20):
    """Not in ONNX Runtime, whose QuantizeLinear truncates float16 in 1.28 and before."""
    quantized.export(path)
    onnx.checker.check_model(path, full_check=True)
    actual = in_true_float16(path, x)
    assert sqnr(quantized(x), actual) - 3 >= sqnr(model(x), actual) >= least_db


def types_of(path, operator):
    values = (node.outputs[0] for node in ir.load(path).graph if node.op_type == operator)
    return [value.dtype.name for value in values]


def between_layers(function, gain):
    model = Lambda(lambda m, x: m.b(function(m.a(x))), a=nn.Linear(64, 64, bias=False), b=nn.Linear(64, 8, bias=False))
    model.a.weight.data *= gain
    return model


NORMS = {
    "rms": lambda h: h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6),
    "product": lambda h: h / ((h * h).sum(-1, keepdim=True) + 1e-12).sqrt(),
    "fused": lambda h: F.rms_norm(h, (64,)),
    "unit": F.normalize,
    "layer": lambda h: F.layer_norm(h, (64,), eps=1e-12),
    "group": lambda h: F.group_norm(h, 2),
}


@pytest.mark.filterwarnings("error::fxq.errors.SpeedWarning")
@pytest.mark.parametrize(
    ("norm", "gain"),
    [("rms", 500), *(pytest.param(norm, gain, marks=exhaustive) for norm in NORMS for gain in (0.01, 1, 400))],
)
def test_a_norm_neither_overflows_nor_makes_the_layers_float32(norm, gain, path):
    model, batches = between_layers(NORMS[norm], gain), noise(8, 64)
    quantized = fxq.quantize(model, batches, target="tensorrt", effort="fast")
    quantized.export(path, check=False)
    assert sqnr(model(batches[0]), in_true_float16(path, batches[0])) > 30
    assert in_true_float16(path, torch.zeros(2, 64)).isfinite().all()
    assert set(types_of(path, "DequantizeLinear")) == {"FLOAT16"}


@pytest.mark.filterwarnings("error::fxq.errors.SpeedWarning")
@pytest.mark.parametrize(
    ("scheme", "is_loaded"),
    [
        ("w8a8", True),
        *(pytest.param(*case, marks=exhaustive) for case in [("w8a8", False), ("w4", True), ("w4", False)]),
    ],
)
def test_a_layer_that_overflows_on_any_calibration_sample_stays_float32(scheme, is_loaded, path):
    model, batches = between_layers(lambda h: F.layer_norm(h, (64,)), 1000), noise(8, 64)
    batches[-1][-1] *= 200
    quantized = fxq.quantize(model, batches, target="tensorrt", scheme=scheme, ranges="minmax", **UNREFINED)
    if is_loaded:
        quantized.save(path)
        quantized = fxq.load(path)
    quantized.export(path)
    loud = batches[-1][-1:]
    assert sqnr(model(loud), in_true_float16(path, loud)) > 15
    assert types_of(path, "MatMul") == ["FLOAT", "FLOAT16"]


@pytest.mark.filterwarnings("error::fxq.errors.SpeedWarning")
def test_masked_attention_stays_float16_and_finite(path):
    def attend(m, pair):
        x, keep = pair
        scores = m.a(x) @ x.mT + (1 - keep[:, None].float()) * torch.finfo(torch.float32).min
        return m.b(scores.softmax(-1) @ x)

    model = Lambda(attend, a=nn.Linear(16, 16), b=nn.Linear(16, 4))
    batches = [{"x": (x, torch.ones(4, 6, dtype=torch.int64))} for x in noise(4, 6, 16)]
    fxq.quantize(model, batches, target="tensorrt", effort="fast").export(path)
    x, keep = torch.randn(4, 6, 16), (torch.arange(6) < torch.tensor([[6], [3], [1], [0]])).long()
    actual = in_true_float16(path, x, keep)
    assert actual.isfinite().all() and sqnr(model((x, keep))[:3], actual[:3]) > 25
    assert types_of(path, "Softmax") == ["FLOAT16"]


@exhaustive
def test_a_model_that_float16_is_too_coarse_for_keeps_float32(path):
    model, batches = between_layers(lambda h: F.layer_norm(h + 2000, (64,)), 1), noise(8, 64)
    with pytest.warns(UserWarning, match="keeps float32"):
        fxq.quantize(model, batches, target="tensorrt", effort="fast").export(path, check=False)
    assert sqnr(model(batches[0]), in_true_float16(path, batches[0])) > 30


def test_verify_sees_an_overflow(path, monkeypatch):
    model, batches = between_layers(NORMS["rms"], 500), noise(8, 64)
    quantized = fxq.quantize(model, batches, target="tensorrt", effort="fast")
    monkeypatch.setattr(float16, "fit_to_float16", lambda *_, **__: set())
    monkeypatch.setattr(float16, "FLOAT16_DB", -math.inf)
    quantized.export(path)
    monkeypatch.undo()
    found = fxq.verify(quantized, path, batches[:1])
    assert found.is_wrong and found.sqnr == pytest.approx(
        sqnr(model(batches[0]), in_true_float16(path, batches[0])), abs=1
    )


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
    check_in_float16(model, quantized, path, batches[0])
    file = File(path)
    operands = [[file.dequantizer(node, port) for port in (0, 1)] for node in file.nodes("MatMul")]
    assert sum(all(own and own.input[0] not in file.stored for own in pair) for pair in operands) == products
