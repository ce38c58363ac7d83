import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import fxq
from fxq import Format, Scheme, Target
from fxq.backends.openvino.session import import_openvino
from tests.backends import rules, toolchain
from tests.support import Lambda, SmallResNet, check_export, images, mlp, noise, run, small_bert, sqnr, tokens


def untouchable():
    raise AssertionError("calibration started")
    yield


@pytest.mark.parametrize(
    ("target", "scheme", "message"),
    [
        ("tensorrt", "w8a16", "nearest that it can is 'w8a8'"),
        ("tensorrt", "w8", "nearest that it can is 'w4'"),
        ("tensorrt", "fp8-e5m2", "nearest that it can is 'fp8'"),
        ("qnn", "w16a16", "nearest that it can is 'w8a16'"),
        ("tensorrt", Scheme(Format(8, symmetric=True), Format(8)), "activations int8 per tensor"),
    ],
)
def test_what_a_target_cannot_do_is_refused_before_calibration(target, scheme, message):
    with pytest.raises(fxq.FxqError, match=message):
        fxq.quantize(mlp(4, 4), untouchable(), target=target, scheme=scheme)


@pytest.mark.parametrize(
    "fields",
    [
        {"layers": ["convolution"]},
        {"integer_operators": ["plus"]},
        {"schemes": "w8a8"},
        {"bias_bits": 4},
        {"weights": 8},
    ],
)
def test_an_impossible_target_is_refused(fields):
    with pytest.raises(fxq.FxqError):
        Target("mine", **fields)


def test_tensorrt_quantizes_only_the_skip_of_a_residual_addition(path):
    fxq.quantize(SmallResNet(), images(), target="tensorrt").export(path)
    file = rules.File(path)
    [add] = (node for node in file.nodes("Add") if node.input[1] not in file.stored)
    assert file.dequantizer(add, 0) and not file.dequantizer(add, 1)


def test_tensorrt_packs_the_layers_that_its_blocks_fit(path):
    model, batches = mlp(8, 64, 128, 40, 40, 4), noise(8, 8)
    check_export(model, fxq.quantize(model, batches, target="tensorrt", scheme="w4"), path, batches[0], optimize=False)
    rules.check("tensorrt", path)
    file = rules.File(path)
    assert [file.code_type(node) == onnx.TensorProto.INT4 for node in file.dequantizers] == [0, 1, 1, 0, 0]


def test_operators_that_share_a_scale_have_one(path):
    model = Lambda(lambda m, x: m.c(torch.cat([m.a(x), m.b(x * 9)], 1)), a=mlp(4, 4), b=mlp(4, 4), c=mlp(8, 2))
    quantized = fxq.quantize(model, batches := noise(8, 4), target="power-of-two")
    cat = quantized.graph.operations["cat"]
    assert len({variable.quantizer for variable in (*cat.inputs, cat.children[0].output)}) == 1
    check_export(model, quantized, path, batches[0], optimize=False)


@pytest.mark.parametrize("rounding", ["half_even", "half_up", "toward_zero"])
@pytest.mark.sampled(2)
def test_a_side_file_carries_all_that_the_simulation_computes(rounding, path):
    mine = replace(Target.named("qnn"), name="mine", activations=Format(rounding=rounding), bias_bits=16)
    model, batches = SmallResNet(), images()
    fxq.quantize(model, batches, target=mine).save(path.with_suffix(".fxq"))
    quantized = fxq.load(path.with_suffix(".fxq"))
    quantized.export(path, format="encodings")

    onnx.checker.check_model(path, full_check=True)
    actual = run(toolchain.apply_encodings(path), batches[0], optimize=False)
    assert sqnr(quantized(batches[0]), actual) > sqnr(model(batches[0]), actual) + 10
    document = json.loads(path.with_suffix(".encodings").read_text())
    described = {entry["name"]: entry["bw"] for entry in document["activation_encodings"] + document["param_encodings"]}
    assert described.keys() == {note.tensor_name for note in onnx.load(path).graph.quantization_annotation}
    assert set(described.values()) == {8, 16}


def test_a_rounding_that_quantize_linear_lacks_is_refused_there(path):
    with pytest.raises(fxq.FxqError, match=r"half_away_from_zero.*format='encodings'"):
        fxq.quantize(mlp(4, 4), noise(8, 4), target="ncnn").export(path, format="qdq")


def test_sizes_fix_axes_in_the_file(path):
    model = mlp(4, 4)
    fxq.quantize(model, noise(8, 4), target="qnn").export(path, sizes={"batch": 1})
    assert sqnr(model(x := torch.randn(1, 4) / 2), run(path, x)) > 25
    assert onnx.load(path).graph.input[0].type.tensor_type.shape.dim[0].dim_value == 1


@pytest.mark.parametrize("opset", [13, *(pytest.param(own, marks=pytest.mark.exhaustive) for own in (17, 19))])
def test_older_opsets_compute_the_same(opset, path):
    for model, batches in ((SmallResNet(), images()), (small_bert(), [tuple(tokens(8).values()) for _ in range(4)])):
        quantized = fxq.quantize(model, batches, effort="fast")
        quantized.export(path, opset=opset)
        onnx.checker.check_model(path, full_check=True)
        inputs = torch.utils._pytree.tree_leaves(batches[0])
        assert sqnr(quantized(*inputs), run(path, *inputs)) > sqnr(model(*inputs), run(path, *inputs)) + 6
        assert [entry.version for entry in onnx.load(path).opset_import] == [opset]


def test_an_opset_that_lacks_the_scheme_is_refused(path):
    with pytest.raises(fxq.FxqError, match="Use opset=21"):
        fxq.quantize(mlp(4, 4), noise(8, 4), scheme="w8a16").export(path, opset=17)


def test_openvino_runs_its_file_on_integer_kernels(path):
    quantized = fxq.quantize(SmallResNet(), batches := images(), target="openvino")
    quantized.export(path)
    found = fxq.verify(quantized, path, batches)
    assert found.runtime == "OpenVINO" and not found.is_wrong and found.agreement > 40  # in bfloat16, on some CPUs
    assert sum(found.integer_kernels.values()) == 4


@pytest.mark.exhaustive
def test_openvino_gathers_from_a_slice(path):
    def forward(m, x):
        return m.a(x)[..., :4].gather(1, x[..., :4].argsort(1))

    quantized = fxq.quantize(Lambda(forward, a=nn.Linear(8, 8)), batches := noise(4, 6, 8), target="openvino")
    quantized.export(path)
    assert fxq.verify(quantized, path, batches).sqnr > 30


@pytest.mark.exhaustive
def test_what_openvino_cannot_open_is_named(path):
    def forward(m, x):
        return nn.functional.grid_sample(m.a(x), x.movedim(1, -1).tanh(), align_corners=False)

    model, batches = Lambda(forward, a=nn.Conv3d(3, 4, 1)), noise(2, 3, 4, 4, 4)
    (quantized := fxq.quantize(model, batches, target="openvino", effort="fast")).export(path)
    with pytest.raises(fxq.FxqError, match="GridSample"):
        fxq.verify(quantized, path, batches)


@pytest.mark.exhaustive
def test_openvino_pools_integers(path):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(16, 16, 3)).eval()
    quantized = fxq.quantize(model, batches := images(size=16), target="openvino", effort="fast")
    quantized.export(path)
    compiled = import_openvino().Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    nodes = [node.get_rt_info() for node in compiled.get_runtime_model().get_ordered_ops()]
    assert [node["runtimePrecision"] for node in nodes if node["layerType"] == "Pooling"] == ["u8"]
    found = fxq.verify(quantized, path, batches)
    assert not found.is_wrong and found.agreement > 40  # in bfloat16, on some CPUs


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(33, 16), (33,)),
        (nn.Conv2d(3, 16, 3), (3, 8, 8)),
        (nn.Conv2d(7, 16, 3), (7, 8, 8)),
        (nn.Conv2d(16, 16, 3), (16, 8, 8)),
        (nn.Conv2d(24, 32, 3, groups=4), (24, 8, 8)),
        (nn.Conv2d(16, 16, 3, groups=16), (16, 8, 8)),
        (nn.ConvTranspose2d(16, 16, 3), (16, 8, 8)),
    ],
)
@pytest.mark.sampled(2)
def test_openvino_does_not_saturate_without_vnni(layer, shape, path):
    layer.reset_parameters()
    nn.init.uniform_(layer.weight, -0.5, 1)
    quantized = fxq.quantize(layer, [x := torch.rand(8, *shape)], target="openvino", effort="fast")
    quantized.export(path)
    np.save(path.with_name("x.npy"), x)
    command = [sys.executable, "-c", IN_OPENVINO, path]
    subprocess.run(command, check=True, cwd=path.parent, env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"})
    assert sqnr(quantized(x), torch.from_numpy(np.load(path.with_name("y.npy")))) > 60


IN_OPENVINO = """
import numpy, sys
sys.modules["openvino.tools"] = None  # it sends telemetry
import openvino
model = openvino.Core().compile_model(sys.argv[1], "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
numpy.save("y", model(numpy.load("x.npy"))[0])
"""

WITHOUT_VNNI = """
import numpy, onnxruntime, sys
for name in sys.argv[1:]:
    numpy.save(name, onnxruntime.InferenceSession(f"{name}.onnx").run(None, {"input": numpy.load("x.npy")})[0])
"""


@pytest.mark.exhaustive
@pytest.mark.skipif(not shutil.which("valgrind"), reason="valgrind hides VNNI from the runtime")
def test_only_unrestricted_weights_saturate_without_vnni(tmp_path):
    model, batches = mlp(64, 64, 16), [torch.rand(8, 64) for _ in range(4)]
    targets = ["onnxruntime-avx2", "onnxruntime", "onnxruntime-vnni"]
    models = {target: fxq.quantize(model, batches, target=target) for target in targets}
    np.save(tmp_path / "x.npy", batches[0])
    for target, quantized in models.items():
        quantized.export(tmp_path / f"{target}.onnx")
    command = ["valgrind", "-q", "--tool=none", sys.executable, "-c", WITHOUT_VNNI, *targets]
    subprocess.run(command, check=True, cwd=tmp_path)

    found = [sqnr(models[name](batches[0]), torch.from_numpy(np.load(tmp_path / f"{name}.npy"))) for name in targets]
    print(dict(zip(targets, found, strict=True)))
    assert min(found[:2]) > 60 and found[2] < 30
