"""Formats with blocks, from calibration to training, on a back end that takes them all."""

import pytest
import torch
from torch import nn

import fxq
from fxq import Format, Kernel, Pattern, Scheme
from fxq.ir.layers import all_layers
from fxq.numerics.formats import MXFP4, NVFP4
from tests.support import sqnr

pytestmark = pytest.mark.filterwarnings("ignore::fxq.AccuracyWarning", "ignore:No integer kernel")

IQ4_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
SIGNED = {"symmetric": True, "granularity": 32, "scale": "float16", "signed_scale": True}
SCHEMES = {
    "q4_0": Scheme(Format(4, **SIGNED)),
    "q5_0": Scheme(Format(5, **SIGNED)),
    "iq4_nl": Scheme(Format(4, **SIGNED, levels=IQ4_NL)),
    "by token": Scheme(
        Format(4, symmetric=True, granularity=32, scale="bfloat16"), Format(granularity="token"), dynamic=True
    ),
    "nvfp4": Scheme(NVFP4, NVFP4),
    "mxfp4": Scheme(MXFP4, MXFP4, dynamic=True),
}


class Blocks(fxq.Backend):
    name = "blocks"

    def __init__(self, scheme):
        self.kernels = [Kernel("linear", Pattern("linear"), schemes=[scheme], output="float"), Kernel.FLOAT]

    def write(self, graph, path): ...

    def open(self, path): ...


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 32)).eval()


@pytest.fixture
def batches():
    """Correlated, so that feedback has something to work with."""
    return list((torch.randn(4, 8, 32, 12) @ torch.randn(12, 64) + 0.3 * torch.randn(4, 8, 32, 64)).unbind())


def assert_on_grid(graph, format):
    """By casts, which are not how the format rounds."""
    for layer in all_layers(graph):
        quantizer, weight = layer.weight_quantizer, layer.weight.value
        assert quantizer.format == format
        scale, codes = quantizer.scale, quantizer(weight) / quantizer.broadcast_scales()[0]
        if format.tensor_scale:
            scale = scale / (scale.max() / 448).log2().ceil().exp2()
        assert scale.to(format.scale_type.dtype).float().equal(scale)
        assert scale.all() and (scale < 0).any() == format.signed_scale
        levels = getattr(format.element, "levels", range(format.lowest, format.highest + 1))
        assert set(codes.unique().tolist()) <= set(levels)


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_feedback_rounds_to_the_format_and_saving_keeps_it(scheme, model, batches, tmp_path):
    options = {"target": Blocks(scheme), "scheme": scheme}
    nearest, refined = (fxq.quantize(model, batches[1:], effort=effort, **options) for effort in ("fast", "balanced"))
    assert_on_grid(refined.graph, scheme.weights)
    x = batches[0]
    assert sqnr(model(x), refined(x)) > sqnr(model(x), nearest(x)) + 1 > 12
    refined.save(tmp_path / "model.fxq")
    assert fxq.load(tmp_path / "model.fxq")(x).equal(refined(x))


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_training_keeps_to_the_format(scheme, model, batches):
    trained = fxq.prepare_qat(model, batches, target=Blocks(scheme), scheme=scheme)
    optimizer, x = torch.optim.Adam(trained.parameters(), 1e-3), batches[0]
    wanted, losses = model(x).detach() + 0.3, []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(nn.functional.mse_loss(trained(x), wanted))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0]
    assert all(parameter.grad is not None for parameter in trained.parameters())
    frozen = fxq.QuantizedModel(trained.eval().graph)
    assert_on_grid(frozen.graph, scheme.weights)
    assert sqnr(trained(x), frozen(x)) > 60


@pytest.mark.parametrize("name", ["iq4_nl", "nvfp4", "mxfp4"])
def test_converting_analysis_and_budgets_know_the_format(name, model, batches):
    options = {"target": Blocks(SCHEMES[name]), "scheme": SCHEMES[name], "effort": "fast"}
    quantized, x = fxq.quantize(model, batches, **options), batches[0]
    assert sqnr(quantized(x), quantized.convert()(x)) > 60
    for layer in fxq.analyze(quantized, batches[:1]).layers:
        assert layer.weight.clipped < 0.03 and not (layer.input and layer.input.clipped)
    assert fxq.quantize(model, batches, min_sqnr=quantized.sqnr + 1, **options).sqnr >= quantized.sqnr + 1


@pytest.mark.parametrize("name", ["q4_0", "iq4_nl", "by token", "nvfp4"])
def test_onnx_targets_refuse_what_they_cannot_write(name, model, batches, tmp_path):
    with pytest.raises(fxq.FxqError, match="ONNX"):
        fxq.quantize(model, batches, scheme=SCHEMES[name])
    quantized = fxq.quantize(model, batches, target=Blocks(SCHEMES[name]), scheme=SCHEMES[name], effort="fast")
    with pytest.raises(fxq.FxqError, match="ONNX"):
        fxq.QuantizedModel(quantized.graph, target="onnxruntime").export(tmp_path / "model.onnx")
