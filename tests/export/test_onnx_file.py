import gc
import math

import onnx
import onnx_ir
import pytest
import torch
from torch import nn

import fxq
from fxq import Format, Scheme
from tests.support import Lambda, SmallResNet, check_export, images, kernels, mlp, noise, run, small_bert, sqnr, tokens


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    fxq.quantize(SmallResNet(), images()).export(path)
    return path


def test_versions_names_and_no_local_paths(exported):
    model = onnx.load(exported)
    assert (model.ir_version, [(o.domain, o.version) for o in model.opset_import]) == (10, [("", 21)])
    assert [value.name for value in (*model.graph.input, *model.graph.output)] == ["image", "output"]
    assert b".py" not in exported.read_bytes()


def test_weights_are_integers_and_every_quantized_tensor_is_annotated(exported):
    graph = onnx.load(exported).graph
    notes = {
        a.tensor_name: [entry.value for entry in a.quant_parameter_tensor_names] for a in graph.quantization_annotation
    }

    assert all(t.data_type != onnx.TensorProto.FLOAT for t in graph.initializer if len(t.dims) > 1)
    assert notes == {node.input[0]: list(node.input[1:]) for node in graph.node if node.op_type == "DequantizeLinear"}


SCHEMES = {
    "w8a8": "MatMulIntegerToFloat",
    "w4a8": "MatMulIntegerToFloat",
    "w4a4": "MatMulIntegerToFloat",
    "w2a6": "MatMulIntegerToFloat",
    "w8a8-dynamic": "DynamicQuantizeMatMul",
    "w8": "MatMulNBits",
    "w4": "MatMulNBits",
    "w3": "MatMulNBits",
    "w8a16": None,
    "w12a12": None,
    "w16": None,
    Scheme(Format(8), Format(8, symmetric=True)): "MatMulIntegerToFloat",
    Scheme(Format(6, granularity="channel"), Format(5, symmetric=True)): "MatMulIntegerToFloat",
    Scheme(Format(4, symmetric=True, granularity=16), Format(8)): None,
    Scheme(Format(4, granularity=24)): None,
}


@pytest.mark.filterwarnings("ignore::fxq.AccuracyWarning")
@pytest.mark.parametrize(
    ("scheme", "kernel"), SCHEMES.items(), ids=lambda value: value if isinstance(value, str) else ""
)
@pytest.mark.sampled(2)
def test_every_scheme_runs_as_simulated(scheme, kernel, path):
    convolutions = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, padding=1), nn.ReLU()
    )
    model = Lambda(lambda m, x: m.head(m.convolutions(x).flatten(2)), convolutions=convolutions, head=mlp(9, 40, 40, 5))
    batches = images()
    check_export(model, fxq.quantize(model, batches, scheme=scheme), path, batches[0], least_db=8, nearer_db=10)
    assert kernel is None or kernel in kernels(path)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    "weights", [Format(8, symmetric=True, granularity="channel"), Format(8), Format(4, granularity=16)], ids=str
)
def test_shared_and_tied_weights_run_packed_and_stand_once(weights, optimize, path):
    model = Lambda(
        lambda m, x: nn.functional.linear(m.mix(m.mix(m.table(x).tanh()).tanh()), m.table.weight),
        table=nn.Embedding(1000, 40),
        mix=nn.Linear(40, 40),
    )
    batches = [torch.randint(0, 1000, (4, 6)) for _ in range(4)]
    quantized = fxq.quantize(model, batches, scheme=Scheme(weights))
    check_export(model, quantized, path, batches[0], least_db=15, nearer_db=20, optimize=optimize)
    assert kernels(path)["MatMulNBits"] == 3 and not kernels(path).keys() & {"Gemm", "MatMul"}
    assert sum(math.prod(tensor.dims) >= 40_000 for tensor in onnx.load(path).graph.initializer) == 1


def checked_kernels(model, batches, path, **options):
    """What ONNX Runtime runs, for a file that is near the float model and far nearer the simulation."""
    quantized = fxq.quantize(model, batches, effort="fast")
    quantized.export(path, **options)
    actual = run(path, batches[0])
    assert sqnr(quantized(batches[0]), actual) > sqnr(model(batches[0]), actual) + 20 > 50
    return kernels(path)


@pytest.mark.parametrize("opset", [13, 17, 21])
def test_a_norm_after_a_residual_keeps_its_own_kernel(opset, path):
    model = Lambda(lambda m, x: m.norm(x + m.fc(x)), fc=nn.Linear(16, 16), norm=nn.LayerNorm(16))
    ran = checked_kernels(model, noise(4, 6, 16), path, opset=opset)
    assert ran["Sum"] == 1 and not ran["SkipLayerNormalization"]


def patch_embedding(convolution):
    width = convolution.out_channels
    return Lambda(
        lambda m, x: m.head(m.norm(m.patches(x).flatten(2).mT)),
        patches=convolution,
        norm=nn.LayerNorm(width),
        head=nn.Linear(width, 8),
    )


@pytest.mark.parametrize("options", [{}, {"sizes": {"batch": 8}}, {"opset": 17}], ids=str)
@pytest.mark.parametrize(
    ("type", "kernel", "sizes"),
    [(nn.Conv1d, 4, [18]), (nn.Conv2d, 4, [8, 12]), (nn.Conv2d, (2, 3), [9, 8]), (nn.Conv3d, (1, 2, 2), [2, 4, 5])],
)
@pytest.mark.sampled(4)
def test_a_patch_embedding_is_an_integer_product_with_a_float_result(type, kernel, sizes, options, path):
    ran = checked_kernels(patch_embedding(type(3, 16, kernel, kernel)), noise(8, 3, *sizes), path, **options)
    assert ran["MatMulIntegerToFloat"] + ran["QGemm"] == 2 and not ran.keys() & {"Conv", "QLinearConv", "MatMul"}


@pytest.mark.exhaustive
def test_a_patch_embedding_takes_images_of_other_sizes(path):
    model = patch_embedding(nn.Conv2d(3, 16, 4, 4))
    quantized = fxq.quantize(model, [*noise(8, 3, 16, 16), *noise(8, 3, 20, 24)], effort="fast")
    check_export(model, quantized, path, torch.randn(2, 3, 14, 31))


@pytest.mark.parametrize("scheme", ["w8", "w4", "w8a16", Scheme(Format(4, granularity=7))], ids=str)
@pytest.mark.sampled(4)
def test_the_weights_of_float_layers_are_folded_at_load(scheme, path):
    model, batches = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ConvTranspose2d(8, 8, 3), mlp(8, 20, 20, 4)), images()
    check_export(model, fxq.quantize(model, batches, scheme=scheme, effort="fast"), path, batches[0], least_db=8)
    found = kernels(path)
    assert found["DequantizeLinear"] == found["QuantizeLinear"] and not found["Cast"]


def test_four_bit_weights_are_packed_and_still_reach_the_integer_kernel(path):
    model, batches = nn.Sequential(*(nn.Conv2d(3 if not index else 8, 8, 1) for index in range(3))), images()
    check_export(model, fxq.quantize(model, batches, scheme="w4a8", effort="fast"), path, batches[0], least_db=8)
    assert any(t.data_type == onnx.TensorProto.INT4 and len(t.dims) == 4 for t in onnx.load(path).graph.initializer)
    assert kernels(path)["QLinearConv"] == 3


def promoting():
    return Lambda(lambda m, x: m.fc(x) * (x > 0) + x.long().flatten(1) / 2, fc=nn.Linear(4, 4)), noise(8, 4)


@pytest.mark.parametrize(
    "case", [lambda: (SmallResNet(), images()), lambda: (small_bert(), [tuple(tokens(9).values())]), promoting]
)
@pytest.mark.sampled(2)
def test_skipping_the_exporters_second_trace_changes_no_result(case, monkeypatch, path):
    model, batches = case()
    quantized = fxq.quantize(model, batches, effort="fast")
    quantized.export(path)
    monkeypatch.setattr("fxq.onnx.translation._survives", lambda target, table: False)
    quantized.export(public := path.with_name("public.onnx"))
    torch.testing.assert_close(run(path, batches[0]), run(public, batches[0]), rtol=0, atol=0)


def test_a_large_model_keeps_its_tensors_beside_the_file(monkeypatch, path):
    monkeypatch.setattr("fxq.onnx.onnx_model._MOST_EMBEDDED_BYTES", 1000)
    model, batches = mlp(64, 64, 8), noise(8, 64)
    quantized = fxq.quantize(model, batches, effort="fast")
    for _ in range(2):  # the second time over the first
        check_export(model, quantized, path, batches[0])
    assert sorted(file.name for file in path.parent.iterdir()) == ["model.onnx", "model.onnx.data"]


def test_a_guard_against_division_by_zero_survives(path):
    model = Lambda(lambda m, x: m.fc(x) + x / (x.abs() + 1e-9), fc=nn.Linear(4, 4))
    fxq.quantize(model, noise(8, 4)).export(path)
    assert sqnr(model(torch.zeros(1, 4)), run(path, torch.zeros(1, 4))) > 30


def test_refusals_leave_no_file(path):
    quantized = fxq.quantize(Lambda(lambda m, x: m.fc(x).digamma(), fc=nn.Linear(4, 4)), noise(8, 4), scheme="w16")
    with pytest.raises(fxq.FxqError, match="no folder"):
        quantized.export(path.parent / "missing" / "model.onnx")
    with pytest.raises(fxq.FxqError, match="digamma"):
        quantized.export(path)
    assert not list(path.parent.iterdir())


def test_nothing_keeps_the_files_weights_in_memory(path):
    def built():
        gc.collect()
        return sum(type(item) is onnx_ir.Graph and len(item.initializers) > 40 for item in gc.get_objects())

    torch.onnx.export(nn.Conv2d(1, 1, 1), (torch.ones(1, 1, 2, 2),))  # which leaves state in onnxscript's rules
    before = built()
    fxq.quantize(mlp(*[8] * 9), noise(4, 8), effort="fast").export(path)
    assert built() <= before
