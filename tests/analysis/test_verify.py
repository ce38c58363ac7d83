import dataclasses

import numpy as np
import onnx
import pytest
import torch
import torchvision
from onnx import numpy_helper
from torch import nn

import fxq
from fxq.backends.openvino.session import import_openvino
from tests.support import Lambda, SmallResNet, images, mlp, noise, run, small_bert, sqnr, tokens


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
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(1.02), name))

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


@pytest.mark.parametrize("offset", [1000, pytest.param(0, marks=pytest.mark.exhaustive)])
def test_openvino_runs_with_its_defaults(offset, path):
    """They are bfloat16 or float16 on many CPUs, and round the input of a weight-only layer on others."""
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 8)).eval()
    model[0].bias.data += offset
    quantized = fxq.quantize(model, [x := torch.randn(8, 64)], target="openvino", scheme="w8", effort="fast")
    quantized.export(path, check=False)  # before 1.27, ONNX Runtime's own LayerNorm fails at this offset
    as_a_user = sqnr(model(x), torch.from_numpy(import_openvino().Core().compile_model(path, "CPU")(x.numpy())[0]))
    found = fxq.verify(quantized, path, [x])
    assert found.sqnr == pytest.approx(as_a_user, abs=0.5)
    assert found.is_wrong == ("INFERENCE_PRECISION_HINT" in found.verdict) == (as_a_user < 27)


def best_rows(m, rows):
    scores, best = rows[..., 4].sigmoid().topk(20)
    return torch.cat([rows[..., :4].gather(1, best[..., None].expand(-1, -1, 4)), scores[..., None]], -1)


def second_stage(m, rows):
    return m.head(best_rows(m, rows))


def suppressed(m, rows):
    corners = torch.cartesian_prod(*[torch.arange(14.0)] * 2) + rows[0, :, :2]
    boxes, scores = torch.cat([corners, corners + 3], -1), rows[0, :, 4].sigmoid()
    kept = torchvision.ops.nms(boxes, scores, 0.5)
    return boxes[kept], scores[kept], scores[kept].sum()


@pytest.mark.filterwarnings("error:.*keeps float32", "ignore::fxq.errors.AccuracyWarning")
@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
@pytest.mark.parametrize("choose", [second_stage, best_rows, suppressed])
@pytest.mark.sampled(6)
def test_rows_that_tie_are_no_fault_but_a_wrong_choice_is(choose, target, path):
    def choose_the_worst(graph):
        next(node for node in graph.node if node.op_type == "Sigmoid").op_type = "Neg"

    model = Lambda(lambda m, x: choose(m, m.conv(x).flatten(2).mT), conv=nn.Conv2d(3, 5, 3), head=nn.Linear(5, 6))
    batches = noise(1, 3, 16, 16, count=16)
    quantized = fxq.quantize(model, batches, target=target, effort="fast")
    quantized.export(path)
    assert not fxq.verify(quantized, path, batches).is_wrong
    edit(path, choose_the_worst)
    assert fxq.verify(quantized, path, batches).is_wrong


def test_a_rare_loud_sample_counts_wherever_it_is(path):
    model, batches = mlp(16, 16, 8), noise(8, 16, count=20)
    quantized = fxq.quantize(model, batches, effort="fast")
    quantized.export(path)
    batches[13][5] *= 10
    found = fxq.verify(quantized, path, batches)
    assert not found.is_wrong and found.sqnr == pytest.approx(sqnr(model(x := torch.cat(batches)), run(path, x)), abs=2)


def test_the_output_that_fails_is_named(path):
    def alter(graph):
        next(node for node in graph.node if node.op_type == "Sin").op_type = "Cos"

    model = Lambda(lambda m, x: {"scores": m.a(x), "angles": m.b(x).sin()}, a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    quantized = fxq.quantize(model, batches := noise(8, 8), effort="fast")
    quantized.export(path)
    edit(path, alter)
    assert fxq.verify(quantized, path, batches).first_divergence == "angles"


@pytest.mark.exhaustive
@pytest.mark.parametrize("scheme", ["w8", "w4"])
def test_a_folder_of_standard_operators_is_not_called_wrong(scheme, tmp_path):
    quantized = fxq.quantize(small_bert(), batches := [tokens(9) for _ in range(4)], scheme=scheme, effort="fast")
    quantized.export(tmp_path, format="standard")
    assert not fxq.verify(quantized, tmp_path, batches).is_wrong
