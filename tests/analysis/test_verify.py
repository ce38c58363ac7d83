import dataclasses

import onnx
import pytest
import torch
from onnx import numpy_helper

import fxq
from tests.support import SmallResNet, images, mlp, noise, run, small_bert, sqnr, tokens


@pytest.fixture(scope="module")
def case():
    torch.manual_seed(0)
    return (model := SmallResNet()), fxq.quantize(model, batches := images()), batches


def edit(path, change):
    change((model := onnx.load(path)).graph)
    onnx.save(model, path)


def test_a_right_file_is_measured_in_the_runtime(case, path):
    model, quantized, batches = case
    quantized.export(path)
    found = fxq.verify(quantized, path, batches)

    assert not found.is_wrong and found.first_divergence is None
    assert found.sqnr == pytest.approx(sqnr(model(x := torch.cat(batches)), run(path, x)), abs=0.01)
    assert found.integer_kernels["QLinearConv"] == 3 and not found.float_kernels
    assert found.megabytes == path.stat().st_size / 1e6 < found.float_megabytes
    slower = dataclasses.replace(found, latency_ms=2 * found.float_latency_ms)
    assert not slower and "slower than float" in str(slower)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scheme": "w4"},
        *(
            pytest.param(own, marks=pytest.mark.exhaustive)
            for own in ({"scheme": "w8a8-dynamic"}, {"target": "qnn"}, {"scheme": "fp8"})
        ),
    ],
)
@pytest.mark.sampled(2)
def test_a_right_transformer_is_not_called_wrong(options, path):
    quantized = fxq.quantize(small_bert(), batches := [tokens(9) for _ in range(4)], **options)
    quantized.export(path)
    assert not fxq.verify(quantized, path, batches).is_wrong


@pytest.mark.parametrize("name", ["block_2_relu_q.scale", "block.3.weight.scale"])
@pytest.mark.sampled(2)
def test_an_altered_scale_is_caught_and_named(case, name, path):
    def alter(graph):
        [tensor] = (tensor for tensor in graph.initializer if tensor.name == name)
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * 1.02, name))

    _, quantized, batches = case
    quantized.export(path)
    edit(path, alter)
    found = fxq.verify(quantized, path, batches)
    assert not found and found.first_divergence == name and name in found.verdict


def test_an_altered_operator_is_found_by_its_result(case, path):
    def alter(graph):
        next(node for node in graph.node if node.op_type == "Add").op_type = "Mul"

    _, quantized, batches = case
    quantized.export(path)
    edit(path, alter)
    assert fxq.verify(quantized, path, batches).first_divergence == "relu_q/DequantizeLinear"


def test_what_is_not_the_models_file_is_refused(case, path):
    _, quantized, batches = case
    for write, message in [
        (lambda: None, "no file"),
        (lambda: path.write_text("text"), "not ONNX"),
        (lambda: fxq.quantize(mlp(4, 4), noise(8, 4)).export(path), "takes \\['input'\\]"),
        (lambda: quantized.export(path, format="encodings"), "float graph"),
    ]:
        write()
        with pytest.raises(fxq.FxqError, match=message):
            fxq.verify(quantized, path, batches)
