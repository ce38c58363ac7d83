"""From a camera's bytes to integer outputs."""

import onnx
import pytest
import torch
from torch import nn

import fxq
from tests.support import Lambda, SmallResNet, images, kernels, node_types, run, session, sqnr

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def frames(count=4, size=8):
    return [(x.permute(0, 2, 3, 1).sigmoid() * 255).to(torch.uint8).contiguous() for x in images(count, size)]


def normalized(x, mean=MEAN, std=STD):
    return ((x / 255 - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2)


def network(*stem):
    return nn.Sequential(*stem, nn.ReLU(), nn.Conv2d(8, 8, 1)).eval()


@pytest.mark.parametrize(
    "build",
    [
        SmallResNet,
        lambda: network(nn.Conv2d(3, 8, 4, stride=4, bias=False)),
        lambda: network(nn.ZeroPad2d((0, 1, 2, 0)), nn.Conv2d(3, 8, 3, stride=2, padding=(1, 0))),
    ],
)
def test_the_first_layer_reads_the_bytes(build, tmp_path):
    model, [unseen, *seen] = build(), frames(8)
    quantized = fxq.quantize(model, map(normalized, seen), pixels=(MEAN, STD), effort="fast")
    quantized.export(path := tmp_path / "model.onnx")
    assert sqnr(model(normalized(unseen[:3])), run(path, unseen[:3])) > 30
    assert sqnr(quantized(unseen), run(path, unseen)) > 45
    assert not {"QuantizeLinear", "Cast", "Div", "Sub", "Conv"} & set(kernels(path))


def test_frames_and_images_calibrate_alike_and_a_loaded_model_verifies_on_both(tmp_path):
    model, seen = SmallResNet(), frames()
    one, other = (fxq.quantize(model, own, pixels=(MEAN, STD)) for own in (seen, map(normalized, seen)))
    assert torch.equal(one(seen[0]), other(seen[0])) and "forward" not in vars(model)
    one.save(tmp_path / "model.fxq")
    one.export(path := tmp_path / "model.onnx")
    assert not fxq.verify(fxq.load(tmp_path / "model.fxq"), path, [seen[0], normalized(seen[1])]).is_wrong


def test_a_models_own_normalization_is_folded_too_at_any_size(tmp_path):
    model = Lambda(lambda self, x: self.net(x.permute(0, 3, 1, 2) / 127.5 - 1), net=SmallResNet())
    fxq.quantize(model, frames(), dynamic_shapes={"x": [0, 1, 2]}).export(path := tmp_path / "model.onnx")
    [larger] = frames(1, 13)
    assert sqnr(model(larger), run(path, larger)) > 30 and "Cast" not in node_types(path)


@pytest.mark.parametrize(("target", "mean"), [("tensorrt", MEAN), ("onnxruntime", [-1.0] * 3)])
def test_what_cannot_be_folded_is_computed(target, mean, tmp_path):
    model, seen = SmallResNet(), frames()
    fxq.quantize(model, seen, pixels=(mean, STD), target=target, effort="fast").export(path := tmp_path / "model.onnx")
    assert sqnr(model(normalized(seen[0], mean)), run(path, seen[0], optimize=False)) > 30


@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "qnn"])
@pytest.mark.sampled(3)
def test_integer_outputs_come_with_their_scales(target, tmp_path):
    def forward(self, x):
        features = self.net.stem(x)
        return {"logits": self.net(x), "features": features, "flat": features.flatten(1), "best": x.argmax(1)}

    model, [x, *_] = Lambda(forward, net=SmallResNet()), (batches := images())
    fxq.quantize(model, batches, integer_outputs=True, target=target).save(tmp_path / "model.fxq")
    (quantized := fxq.load(tmp_path / "model.fxq")).export(path := tmp_path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    stated, (*codes, best) = session(path).get_modelmeta().custom_metadata_map, run(path, x, optimize=False)
    for name, own in zip(("logits", "features", "flat"), codes, strict=True):
        values = (own.float() - int(stated[f"{name}.zero_point"])) * float(stated[f"{name}.scale"])
        assert own.dtype == torch.uint8 and sqnr(model(x)[name], values) > 28
    assert torch.equal(best, x.argmax(1))
    found = fxq.verify(quantized, path, batches)
    assert not found.is_wrong and found.sqnr == pytest.approx(found.simulated_sqnr, abs=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pixels": (0, 1)}, "not 0 to 255"),
        ({"pixels": ([0.5, 0.5], 1)}, "3 channels"),
        ({"pixels": (0.5, 0)}, "positive standard deviation"),
        ({"pixels": (0, 1), "submodules": ["stem"]}, "whole model"),
        ({"integer_outputs": True, "scheme": "w8"}, "calibrated integer activations"),
    ],
)
def test_what_does_not_fit_is_refused(options, message):
    with pytest.raises(fxq.FxqError, match=message):
        fxq.quantize(SmallResNet(), images(), **options)
