"""Files for ExecuTorch, in its own runtime. Lowering is slow, so each file holds several cases."""

import importlib.metadata
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxq
from fxq.api.targets import BACKENDS
from fxq.cli.main import main
from fxq.errors import ShapeWarning, SpeedWarning
from fxq.ir.layers import all_layers
from fxq.planning.costs import latency, operation_time
from tests.hard_models import CASES
from tests.support import Lambda, SmallResNet, images, mlp, noise, small_bert, sqnr, tokens

BACKEND = BACKENDS["executorch"]
EXACT_DB = 60


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pte"


def quantize(model, batches, **options):
    return fxq.quantize(model, batches, target="executorch", **{"effort": "fast", **options})


def kernels_of(quantized):
    return [quantized.graph.plan[layer.op].kernel for layer in all_layers(quantized.graph)]


def test_a_linear_layer_has_calibrated_scales_only_between_layers_on_rows():
    assert kernels_of(quantize(mlp(8, 8, 8), noise(4, 8))) == ["qs8 linear", "qd8 linear"]
    assert kernels_of(quantize(mlp(8, 8, 8), noise(4, 3, 8))) == ["qd8 linear", "qd8 linear"]


def test_rows_that_fill_no_block_take_8_bits():
    quantized = quantize(mlp(8, 32, 40, 8, 8), noise(4, 8), scheme="w4")
    assert kernels_of(quantized) == ["qd8 linear", "qd8 linear in blocks", "qd8 linear", "qd8 linear"]


def test_what_leaves_the_delegate_is_priced_as_slow():
    graph = quantize(Lambda(lambda m, x: m.a(x).tanh().erf(), a=nn.Conv2d(8, 64, 1)), noise(4, 8, 32, 32)).graph
    assert operation_time(graph.operations["erf"]) > 5 * operation_time(graph.operations["tanh"])


def test_by_default_narrow_layers_stay_float_where_integers_would_be_slower():
    narrow = nn.Conv2d(3, 8, 1), nn.Hardswish(), nn.Conv2d(8, 8, 1), nn.Hardswish()
    model = nn.Sequential(*narrow, nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(128, 512))
    batches = noise(4, 3, 128, 128)
    assert latency(quantize(model, batches, scheme="w8").graph) > 1.2
    quantized = quantize(model, batches, effort="balanced")
    assert kernels_of(quantized) == [None, None, "qd8 linear"] and latency(quantized.graph) <= 1
    assert "Float (for speed): 0, 2" in quantized.summary()


def test_a_convolution_of_volumes_is_refused_before_calibration():
    with pytest.raises(fxq.FxqError, match=r"cannot run 1 \(conv3d"):
        quantize(nn.Sequential(nn.Linear(4, 4), nn.Conv3d(2, 2, 1)), noise(2, 2, 4, 4, 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": {"length": 4}}, "no dynamic axis 'length'"),
        ({"bounds": {"batch": 0}}, "positive integer"),
        ({"opset": 13}, "takes no option 'opset'"),
    ],
)
def test_bad_options_are_refused(options, message, path):
    with pytest.raises(fxq.FxqError, match=message):
        quantize(mlp(8, 8), noise(4, 8)).export(path, **options)


def test_a_missing_or_old_library_is_named_with_its_extra(path, monkeypatch):
    quantized = quantize(mlp(8, 8), noise(4, 8))
    monkeypatch.setitem(sys.modules, "executorch.runtime", None)
    with pytest.raises(fxq.FxqError, match=r"pip install '\.\[executorch\]'"):
        quantized.export(path)
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.7.0")
    with pytest.raises(fxq.FxqError, match=r"0\.7\.0 is older.*pip install"):
        quantized.export(path)


@torch.no_grad()
def test_a_file_takes_each_size_within_its_bound_on_the_captured_path(path):
    model = Lambda(lambda m, x: m.a(x) if x.shape[0] > 2 else -m.a(x), a=nn.Linear(8, 8))
    quantize(model, noise(4, 8)).export(path, bounds={"batch": 6})
    run = BACKEND.open(path)
    for rows in (torch.randn(3, 8), torch.randn(6, 8)):
        assert sqnr(model(rows), run([rows])[0]) > 35
    for size in (2, 7):
        with pytest.raises(RuntimeError):
            run([torch.randn(size, 8)])


def resized(**options):
    return lambda x: F.interpolate(x, **options)


def padded(mode):
    return lambda x: F.pad(x, (2, 1, 0, 1), mode)


GAINS = torch.linspace(-1, 1, 8).view(8, 1, 1)
ON_IMAGES = {
    "arithmetic": [lambda x: x.tanh() * GAINS + 2, F.hardsigmoid, lambda x: x.clamp(GAINS, GAINS + 1)],
    "along an axis": [lambda x: x.softmax(3), lambda x: x.max(1)[0], lambda x: x.mean((2, 3)), lambda x: x @ x.mT],
    "resizing": [resized(scale_factor=2), *(resized(scale_factor=n, mode="bilinear") for n in (1.4, 2))],
    "borders": [*map(padded, ("reflect", "replicate", "circular")), lambda x: F.avg_pool2d(x, 3, 2, (1, 0))],
    "moving": [lambda x: x.permute(0, 2, 3, 1), lambda x: x.chunk(2, 1)[1], lambda x: F.max_pool1d(x.flatten(2), 3)],
    "partly outside": [F.softplus, F.mish, F.logsigmoid, F.softsign, lambda x: F.normalize(x, dim=1)],
    "on integers": [lambda x: x * x, lambda x: (x - x.mT).clamp(0.1, 0.5), lambda x: torch.cat([x, x.relu()], 1)],
}


@pytest.mark.parametrize("family", ON_IMAGES)
@pytest.mark.sampled(7)
@torch.no_grad()
def test_operators_after_a_convolution_are_as_simulated(family, path):
    """The delegate holds an image with its channels last."""
    model = Lambda(lambda m, x: [function(y) for y in [m.a(x)] for function in ON_IMAGES[family]], a=nn.Conv2d(3, 8, 1))
    quantized = quantize(model, batches := images(size=6))
    quantized.export(path, sizes={"batch": 8}, check=False)
    for simulated, actual in zip(quantized(batches[0]), BACKEND.open(path)(batches[:1]), strict=True):
        assert sqnr(simulated, actual) > EXACT_DB


LAYERS = {
    "pointwise": (lambda: nn.Conv2d(4, 8, 1), (4, 5, 5)),
    "strided": (lambda: nn.Conv2d(4, 8, 1, stride=2), (4, 5, 5)),
    "grouped": (lambda: nn.Conv2d(4, 8, 1, groups=2), (4, 5, 5)),
    "sequence": (lambda: nn.Conv1d(4, 8, 3, 2, 1), (4, 9)),
    "transposed sequence": (lambda: nn.ConvTranspose1d(4, 8, 4, 2, 1), (4, 9)),
    "tokens": (lambda: nn.Linear(4, 8), (5, 4)),
}


@pytest.mark.parametrize("scheme", ["w8a8", "w8"])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.sampled(12)
@torch.no_grad()
def test_a_layer_rounds_its_input_as_simulated(name, scheme, path):
    make, shape = LAYERS[name]
    batches = [batch * torch.logspace(0, 1, 3).view(3, *[1] * len(shape)) for batch in noise(3, *shape)]
    quantized = quantize(Lambda(lambda m, x: m.a(x * 2), a=make()), batches, scheme=scheme)
    quantized.export(path, sizes={"batch": 3}, check=False)
    run = BACKEND.open(path)
    assert sqnr(quantized(batches[0]), run(batches[:1])[0]) > EXACT_DB
    assert run.kernels()[0] and not run.kernels()[1]


@pytest.mark.exhaustive
@torch.no_grad()
def test_a_loaded_network_stays_on_integers_in_the_delegate(path, tmp_path):
    quantize(SmallResNet().eval(), batches := images(), effort="balanced").save(tmp_path / "model.fxq")
    quantized = fxq.load(tmp_path / "model.fxq")
    quantized.export(path, sizes={"batch": 1})
    found = fxq.verify(quantized, path, batches)
    assert not found.is_wrong and found.sqnr > 30 and found.float_latency_ms
    assert found.integer_kernels == {"convolution": 3, "linear": 1} and not found.float_kernels and not found.fallbacks


@pytest.mark.exhaustive
@torch.no_grad()
def test_a_transformer_takes_any_length_and_tells_what_is_outside_the_delegate(path):
    model, batches = small_bert(), [tokens(length) for length in (12, 7, 20)]
    quantized = quantize(model, batches)
    quantized.export(path)
    for batch in (tokens(2, size=1), tokens(40, size=16)):
        assert sqnr(model(**batch)[1], BACKEND.open(path)(list(batch.values()))[1]) > 20
    found = fxq.verify(quantized, path, batches)
    assert not found.is_wrong and "3 layer_norm" in found.fallbacks and "Outside the delegate" in str(found)
    assert bool(found) != found.is_slower


@pytest.mark.exhaustive
def test_a_trained_model_exports_what_it_trained(path):
    trainable = fxq.prepare_qat(SmallResNet().eval(), batches := images(), target="executorch", effort="fast")
    optimizer = torch.optim.SGD(trainable.parameters(), 0.01)
    for batch in batches:
        trainable(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    trainable.eval().export(path, sizes={"batch": 8})
    assert sqnr(trainable(batches[0]).detach(), BACKEND.open(path)(batches[:1])[0]) > 45


@pytest.mark.exhaustive
def test_the_command_line_writes_replaces_and_verifies_a_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "phone.py").write_text("from torch import nn\nmodel = nn.Linear(8, 4)\n")
    (tmp_path / "model.pte").write_bytes(b"old")
    np.save("rows.npy", torch.randn(32, 8).numpy())
    options = ["--data", "rows.npy", "--target", "executorch", "--bound", "batch=4", "--save", "model.fxq"]
    assert main(["quantize", "phone.py:model", *options, "-o", "model.pte"]) == 0
    assert main(["verify", "model.fxq", "model.pte", "--data", "rows.npy", "--allow-slower", "--min-sqnr", "35"]) == 0
    assert "Latency in ExecuTorch for [4, 8]" in capsys.readouterr().out


@pytest.mark.exhaustive
def test_what_the_runtime_lacks_or_runs_slowly_is_named(path):
    with pytest.raises(fxq.FxqError, match=r"sort at .*no kernel for sort"):
        quantize(Lambda(lambda m, x: m.a(x).sort()[0], a=nn.Linear(8, 8)), noise(4, 8)).export(path)
    assert not path.exists()
    model = Lambda(lambda m, x: F.conv2d(m.a(x), x[:1, :, :2, :2]), a=nn.Conv2d(3, 3, 1))
    with pytest.warns(SpeedWarning, match="conv2d.*portable kernels"):
        quantize(model, images()).export(path, sizes={"batch": 8})
    model = Lambda(lambda m, x: m.b(m.a(x)[0]), a=nn.RNN(4, 4, batch_first=True), b=nn.Linear(4, 4))
    with pytest.warns(ShapeWarning, match="'length': 3"):
        quantize(model, noise(2, 3, 4)).export(path)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::fxq.errors.ShapeWarning")
@pytest.mark.parametrize("name", [name for name, make in CASES.items() if make().expect != "refuses"])
def test_a_hard_model_is_as_simulated(name, path):
    case = CASES[name]()
    quantized = quantize(case.model, case.batches, effort="balanced")
    quantized.export(path)
    found = fxq.verify(quantized, path, case.batches)
    assert not found.is_wrong and found.sqnr > 20


@pytest.mark.parametrize(
    ("amounts", "value", "is_absorbed"),
    [((1, 1, 2, 2), 0.0, True), ((2, 2), 0.0, True), ((0, 1, 0, 1), 0.0, False), ((1, 1, 1, 1), 0.5, False)],
)
def test_a_convolution_takes_over_the_zeros_that_are_padded_before_it(amounts, value, is_absorbed):
    model = Lambda(lambda m, x: m.a(F.pad(x, amounts, value=value)), a=nn.Conv2d(8, 8, 3, 2, padding=(1, 0)))
    quantized = quantize(model, batches := noise(4, 8, 9, 10))
    assert any(op.type == "pad" for op in quantized.graph.operations.values()) != is_absorbed
    assert sqnr(model(batches[0]), quantized(batches[0])) > 30
