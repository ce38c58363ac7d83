"""Files from a model and batches on a GPU."""

import pytest
import torch
from torch import nn

import fxq
from tests.support import Lambda, SmallResNet, images, run, small_bert, sqnr, tokens

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def on_gpu(model, batches, **options):
    batches = [{k: v.cuda() for k, v in b.items()} if isinstance(b, dict) else b.cuda() for b in batches]
    return fxq.quantize(model.cuda(), batches, effort="fast", **options), batches


@pytest.mark.filterwarnings("error::fxq.errors.NotRunWarning", "error:.*keeps float32")
@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "tensorrt", "qnn", "qnn-int", "ncnn", "power-of-two"])
def test_every_target_exports_and_verifies(target, tmp_path):
    if target in ("openvino", "ncnn"):
        pytest.importorskip(target)
    quantized, batches = on_gpu(SmallResNet(), images(1), target=target)
    quantized.export(path := tmp_path / "model.onnx")
    found = fxq.verify(quantized, path, batches)
    assert not found.is_wrong and found.sqnr > 25
    assert all(tensor.is_cuda for tensor in quantized.state_dict().values())


@pytest.mark.parametrize("options", [{"format": "encodings"}, {"opset": 13}, {"sizes": {"batch": 8}}])
def test_every_kind_of_file_computes_what_the_model_does(options, tmp_path):
    model, batches = SmallResNet(), images(2)
    expected = model(batches[0])
    on_gpu(model, batches)[0].export(path := tmp_path / "model.onnx", **options)
    assert sqnr(expected, run(path, batches[0])) > 25


@pytest.mark.filterwarnings("error::fxq.errors.NotRunWarning", "error:.*keeps float32")
@pytest.mark.parametrize("options", [{}, {"scheme": "w4"}, {"target": "tensorrt"}, {"target": "qnn"}])
def test_a_padded_transformer_exports_and_verifies(options, tmp_path):
    quantized, batches = on_gpu(small_bert(), [tokens(9), tokens(9)], **options)
    quantized.export(path := tmp_path / "model.onnx")
    assert not fxq.verify(quantized, path, batches[:1]).is_wrong


def test_a_loaded_model_with_integer_ends_exports_and_verifies(tmp_path):
    photos = [image.sigmoid() for image in images(2)]
    on_gpu(SmallResNet(), photos, pixels=(0.0, 1.0), integer_outputs=True)[0].save(tmp_path / "model.fxq")
    loaded = fxq.load(tmp_path / "model.fxq").cuda()
    loaded.export(path := tmp_path / "model.onnx")
    frames = (255 * photos[0]).byte().permute(0, 2, 3, 1).cuda()
    assert not fxq.verify(loaded, path, [frames]).is_wrong


def test_a_half_model_gets_float32_ends(tmp_path):
    quantized, batches = on_gpu(SmallResNet().half(), [image.half() for image in images(2)])
    quantized.export(path := tmp_path / "model.onnx", float_type=torch.float32)
    assert not fxq.verify(quantized, path, batches).is_wrong


def test_a_wrong_file_is_refused(tmp_path):
    model = Lambda(lambda m, x: m.b(m.a(x).erf()), a=nn.Conv2d(3, 8, 1), b=nn.Conv2d(8, 8, 1))
    kernel = fxq.Kernel("table", fxq.Pattern("erf"), quantizes_inputs=True, write=lambda w, op, x: w.node("Tanh", x))
    quantized, _ = on_gpu(model, images(2), target=fxq.Target("mine", kernels=[kernel]))
    with pytest.raises(fxq.FxqError, match="erf"):
        quantized.export(tmp_path / "model.onnx")
