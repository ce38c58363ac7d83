"""On a real GPU. `scripts/check-gpu` runs these."""

import copy

import pytest
import torch

import fxq
from tests.support import SmallResNet, check_export, images, mlp, noise, small_bert, sqnr, tokens

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def scales(quantized):
    return [tensor.cpu() for name, tensor in quantized.state_dict().items() if name.endswith(".scale")]


def is_on_gpu(module):
    return all(tensor.is_cuda for tensor in (*module.parameters(), *module.buffers()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_scales_agree_with_the_cpus_under_tf32_and_autocast(dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    model, batches = SmallResNet(64).to(dtype), [batch.to(dtype) for batch in images(size=32)]
    expected = fxq.quantize(model, batches, effort="fast")
    with torch.autocast("cuda"):
        actual = fxq.quantize(model.cuda(), batches, effort="fast")
    torch.testing.assert_close(scales(actual), scales(expected), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    "options",
    [{}, {"ranges": "kl"}, {"scheme": "w4a4", "effort": "best", "steps": 20}, {"scheme": "w4a8", "min_sqnr": 40}],
)
def test_a_model_refined_on_the_gpu_stays_there_and_exports(options, tmp_path):
    model, batches = SmallResNet(), images(8)
    quantized = fxq.quantize(model, batches, device="cuda", **options)
    assert is_on_gpu(quantized) and quantized.sqnr > fxq.quantize(model, batches, **options).sqnr - 3
    assert fxq.analyze(quantized, batches).layers
    check_export(model, quantized.cpu(), tmp_path / "model.onnx", batches[0], least_db=15)


def test_a_transformer_runs_and_saves_from_the_gpu(tmp_path):
    model, batches = small_bert(), [tokens(9) for _ in range(8)]
    quantized = fxq.quantize(copy.deepcopy(model).cuda(), batches)
    quantized.save(tmp_path / "model.fxq")
    on_gpu = quantized(*(tensor.cuda() for tensor in batches[0].values()))[0].cpu()
    assert sqnr(fxq.load(tmp_path / "model.fxq")(**batches[0])[0], on_gpu) > sqnr(model(**batches[0])[0], on_gpu) > 20


@pytest.mark.parametrize("scales", ["learned", "averaged"])
def test_a_training_step_never_waits_for_the_device(scales):
    batches = [batch.cuda() for batch in images()]
    trainable = fxq.prepare_qat(SmallResNet().cuda(), batches, scales=scales)
    trainable(batches[0]).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda"):
            trainable(batches[1]).float().square().mean().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert is_on_gpu(trainable) and all(parameter.grad.isfinite().all() for parameter in trainable.parameters())


def test_compiled_kernels_give_the_plain_results():
    trainable = fxq.prepare_qat(SmallResNet().cuda(), batches := images())
    outputs = [call(batches[0].cuda()) for call in (trainable, torch.compile(trainable, fullgraph=True))]
    gradients = [torch.autograd.grad(output.square().sum(), list(trainable.model.parameters())) for output in outputs]
    assert sqnr(*outputs) > 40 and sqnr(*gradients) > 30


@pytest.mark.parametrize("scheme", ["w8a8", "w8a8-dynamic", "w8", "w4"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_converted_layers_compute_on_the_gpu_what_they_do_on_the_cpu(scheme):
    for model, batches in ((mlp(128, 256, 256, 16), noise(32, 128)), (SmallResNet(), images())):
        converted = fxq.quantize(model, batches, scheme=scheme, effort="fast").convert()
        on_gpu = copy.deepcopy(converted).cuda()
        for x in (batches[0][:1], batches[0]):
            assert sqnr(converted(x), on_gpu(x.cuda()).cpu()) > 35
        assert sqnr(on_gpu(x.cuda()), torch.compile(on_gpu, fullgraph=True)(x.cuda())) > 35
