import copy
import io
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fxq
from fxq.backends.pytorch import PyTorch, onednn, operators
from fxq.backends.pytorch.layers import Quantize
from fxq.errors import SpeedWarning
from fxq.numerics.formats import Format, quantize
from fxq.numerics.quantizers import ActivationQuantizer
from tests.hard_models import CASES
from tests.support import Lambda, SmallResNet, images, mlp, noise, outputs, sqnr

SCHEMES = ["w8a8", "w8a8-dynamic", "w8", "w4"]


def stored_bytes(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    return file.tell()


@pytest.mark.parametrize("scheme", [*SCHEMES, "w4a4", "w8a16", "w12", "fp8"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_it_computes_what_the_simulation_does_for_any_number_of_rows(scheme):
    model = mlp(64, 128, 128, 10)
    quantized = fxq.quantize(model, noise(32, 64), scheme=scheme, effort="fast")
    converted = quantized.convert()
    for rows in (1, 20, 100):
        x = torch.randn(rows, 64)
        assert sqnr(quantized(x), converted(x)) > (35 if scheme in ("w8", "w4", "w12") else 45)
    assert converted(torch.randn(0, 64)).shape == (0, 10)
    assert not any(held.dtype == torch.float32 and held.numel() > 4096 for held in converted.buffers())


@pytest.mark.parametrize("has_kernels", [True, False])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_linear_layers_give_the_bits_of_the_simulation_in_any_batch(has_kernels, monkeypatch):
    monkeypatch.setattr(operators, "HAS_ONEDNN", has_kernels and operators.HAS_ONEDNN)
    model = nn.Sequential(nn.Linear(300, 200), nn.GELU(), nn.Linear(200, 200, bias=False), nn.ReLU(), nn.Linear(200, 9))
    quantized, x = fxq.quantize(model, noise(32, 300), effort="fast"), torch.randn(100, 300)
    with torch.no_grad():
        assert quantized.convert()(x).equal(quantized(x)) and quantized(x[:1]).equal(quantized(x)[:1])
    assert sqnr(model(x), quantized(x)) > 25


def siblings():
    """Three layers that can be one product, beside one without a bias and one that runs twice."""

    def forward(m, x):
        return (
            (m.first(x) * m.second(x)).view(-1, 4, 8).sum(1) + m.narrow(x) + m.bare(x) + m.twice(x) * m.twice(x.sin())
        )

    widths = {"first": 32, "second": 32, "narrow": 8, "bare": 8, "twice": 8}
    return Lambda(forward, **{name: nn.Linear(32, width, bias=name != "bare") for name, width in widths.items()})


@pytest.mark.parametrize("scheme", ["w8a8", "w4a8", "w8a8-dynamic"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_layers_that_read_the_same_values_run_as_one(scheme):
    quantized, x = fxq.quantize(siblings(), noise(32, 32), scheme=scheme, effort="fast"), torch.randn(7, 32)
    converted = quantized.convert()
    assert "4 x int8 product" in converted.summary() and sqnr(quantized(x), converted(x)) > 100


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_only_spent_values_are_overwritten():
    def forward(m, x):
        kept, once = m.first(x * 2), m.second(x)
        grown = (once.mean(1, keepdim=True) * 3) + x
        return kept, nn.functional.gelu(kept) * kept, m.third(grown - 1), x + 1

    model = Lambda(forward, **{name: nn.Linear(32, 32) for name in ("first", "second", "third")})
    quantized, x = fxq.quantize(model, noise(32, 32), effort="fast"), torch.randn(5, 32)
    actual = quantized.convert()(copied := x.clone())
    assert copied.equal(x) and all(sqnr(*pair) > 100 for pair in zip(quantized(x), actual, strict=True))


@pytest.mark.parametrize("combine", [torch.add, torch.sub, torch.mul])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_term_that_the_batch_shares_is_not_overwritten(combine):
    model = Lambda(lambda m, x: m.b(combine(m.a(x.mean(0, keepdim=True)), x)), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    quantized, x = fxq.quantize(model, noise(1, 8, count=16), effort="fast"), torch.randn(4, 8)
    assert sqnr(quantized(x), quantized.convert()(x)) > 100


@pytest.mark.parametrize("convolution", [nn.Conv1d, nn.Conv3d])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_convolutions_of_any_rank_take_a_relu(convolution):
    model = nn.Sequential(first := convolution(3, 8, 3), nn.ReLU(), convolution(8, 4, 1))
    batches = noise(2, 3, *[5] * len(first.stride))
    quantized = fxq.quantize(model, batches, target="tensorrt", effort="fast")  # its codes also stand for negatives
    assert sqnr(quantized(batches[0]), quantized.convert()(batches[0])) > 50


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_autocast_changes_nothing(scheme, monkeypatch):
    monkeypatch.setattr(operators, "HAS_ONEDNN", False)
    converted = fxq.quantize(mlp(512, 10), batches := noise(8, 512), scheme=scheme, effort="fast").convert()
    expected = converted(batches[0])
    program = torch.export.export(converted, (batches[0],)).module()
    with torch.autocast("cpu", torch.float16):
        assert converted(batches[0]).equal(expected) and program(batches[0]).equal(expected)


@given(st.floats(1e-4, 1e3), st.integers(0, 255), st.lists(st.floats(allow_nan=False, width=32), max_size=20))
def test_an_activation_gets_the_codes_of_the_simulation(scale, zero_point, extremes):
    quantizer = ActivationQuantizer(Format(8))
    quantizer.scale, quantizer.zero_point = torch.tensor(scale), torch.tensor(float(zero_point))
    values = torch.cat([torch.arange(-300, 300, 0.5) * scale, torch.tensor(extremes)])
    expected = quantize(values, quantizer.scale, quantizer.zero_point, quantizer.format)
    assert Quantize(quantizer)(values).equal(expected.to(torch.uint8))


@pytest.mark.skipif(not onednn.HAS_ONEDNN, reason="needs an x86 processor")
@pytest.mark.parametrize("lacks_vnni", [True, False])
@pytest.mark.parametrize(("rows", "width", "channels"), [(1, 1, 1), (1, 70, 33), (9, 1, 5), (130, 64, 1), (17, 33, 40)])
def test_both_products_of_onednn_are_exact_for_any_zero_point(rows, width, channels, lacks_vnni, monkeypatch):
    monkeypatch.setattr(onednn, "_lacks_vnni", lambda: lacks_vnni)
    codes, weight = torch.randint(256, (rows, width)), torch.randint(-64, 65, (channels, width))
    product = onednn.product_with(weight.to(torch.int8), 100)
    for zero in (0, 100, 255):
        assert product(codes.byte(), zero, torch.ones(channels), None).long().equal((codes - zero) @ weight.T)


def pooled_resnet():
    return nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU6(), nn.MaxPool2d(3, 1, 1), SmallResNet()).eval()


@pytest.mark.parametrize("has_kernels", [True, False])
@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_convolutions_pools_and_additions_run_on_codes(target, has_kernels, monkeypatch):
    monkeypatch.setattr(operators, "HAS_ONEDNN", has_kernels and operators.HAS_ONEDNN)
    quantized = fxq.quantize(pooled_resnet(), batches := images(), target=target)
    assert sqnr(quantized(batches[0]), quantized.convert()(batches[0])) > 50


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_hard_models(name):
    if (case := CASES[name]()).expect == "works":
        quantized = fxq.quantize(case.model, case.batches)
        reference, simulated, actual = (
            outputs(model, case.batches) for model in (case.model, quantized, quantized.convert())
        )
        assert sqnr(simulated, actual) > min(sqnr(reference, simulated) + 3, 60)


@pytest.mark.parametrize(
    ("build", "shape", "scheme"),
    [(pooled_resnet, (8, 3, 8, 8), "w8a8"), (siblings, (8, 32), "w8a8"), (lambda: mlp(32, 64, 64, 4), (8, 32), "w4")],
)
def test_it_copies_compiles_exports_and_saves(build, shape, scheme, path):
    quantized, x = fxq.quantize(build(), noise(*shape), scheme=scheme, effort="fast"), torch.randn(shape)
    quantized.save(path)
    expected = (converted := fxq.load(path).convert())(x)
    converted.save(path)
    for duplicate in (
        copy.deepcopy(converted).to("cpu").half(),
        torch.compile(converted, fullgraph=True, backend="aot_eager"),
        torch.export.export(converted, (x,)).module(),
        fxq.load(path),
    ):
        assert torch.equal(duplicate(x), expected)
    assert sqnr(quantized(x), torch.export.export(quantized, (x,)).module()(x)) > 100


def test_a_file_of_format_4_gives_the_outputs_that_it_gave():
    saved = Path(__file__).parents[2] / "saved"
    recorded = safetensors.torch.load_file(saved / "converted_v4.safetensors")
    assert sqnr(recorded["output"], fxq.load(saved / "converted_v4.fxq")(recorded["input"])) > 50


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_as_a_target_it_plans_its_kernels_and_exports_a_converted_model(path):
    layers = {"a": nn.Conv2d(3, 8, 1), "b": nn.Conv2d(8, 8, 1), "c": nn.Conv2d(8, 4, 1)}
    model = Lambda(lambda m, x: m.c((m.b(skip := m.a(x).relu()) + skip).relu()), **layers)
    quantized = fxq.quantize(model, batches := images(), target=PyTorch(), effort="fast")
    kernels = [choice.kernel for choice in quantized.graph.plan.values()]
    assert kernels == [*["int8 convolution"] * 3, *["int8 addition"] * 2, "int8 convolution to floats"]
    quantized.export(path)
    actual = fxq.load(path)(batches[0])
    assert sqnr(quantized(batches[0]), actual) > 45 and sqnr(model(batches[0]), actual) > 25


@pytest.mark.parametrize("scheme", ["w8a16", "w8a8-dynamic"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_convolutions_of_different_schemes_follow_each_other(scheme):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.ReLU(), nn.Conv2d(8, 4, 1))
    quantized = fxq.quantize(model, batches := images(), overrides={"2": scheme}, effort="fast")
    assert sqnr(quantized(batches[0]), quantized.convert()(batches[0])) > 50


def test_a_state_dict_replaces_what_the_kernels_have_laid_out(tmp_path):
    first, second = (fxq.quantize(mlp(32, 64, 4), noise(8, 32), effort="fast").convert() for _ in range(2))
    assert sqnr(first(x := torch.randn(8, 32)), second(x)) < 10
    safetensors.torch.save_file(first.state_dict(), tmp_path / "state")
    second.load_state_dict(safetensors.torch.load_file(tmp_path / "state"))
    assert torch.equal(first(x), second(x))


def test_a_trained_model_converts_at_a_quarter_of_the_size():
    trainable = fxq.prepare_qat(model := mlp(256, 512, 256), batches := noise(8, 256), effort="fast")
    trainable(batches[0]).square().sum().backward()
    torch.optim.Adam(trainable.parameters(), 1e-2).step()
    converted = trainable.eval().convert()
    assert sqnr(trainable(batches[1]), converted(batches[1])) > 50 > sqnr(model(batches[1]), converted(batches[1]))
    assert stored_bytes(converted) < 0.27 * stored_bytes(model)


def test_a_layer_without_a_kernel_is_named():
    model = Lambda(lambda m, x: m.lstm(x)[0], lstm=nn.LSTM(8, 8))
    quantized = fxq.quantize(model, batches := noise(5, 4, 8), effort="fast")
    with pytest.warns(SpeedWarning, match="lstm.*unpacked"):
        converted = quantized.convert()
    assert "2 x unpacked" in converted.summary() and sqnr(quantized(batches[0]), converted(batches[0])) > 100


def test_the_product_for_cuda_is_exact(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # oneDNN saturates without VNNI, and CUDA does not
    codes, weight = torch.randint(256, (3, 16), dtype=torch.uint8), torch.randint(-127, 128, (8, 16), dtype=torch.int8)
    product = operators.product_of_signed_bytes(codes, weight, torch.tensor(37.0))
    assert torch.equal(product.long(), (codes.long() - 37) @ weight.long().T)
