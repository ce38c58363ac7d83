"""Quantizing on a GPU, as a user would: nothing is moved to help. `scripts/check-gpu` runs these."""

import pytest
import torch
from torch import nn

import fxq
from tests.cuda.support import Counting, needs_gpu, needs_hardware, on_gpu
from tests.support import Lambda, SmallResNet, images, mlp, noise, run, small_bert, sqnr, tokens

pytestmark = [needs_gpu, pytest.mark.filterwarnings("ignore::UserWarning")]

CASES = {
    "network": lambda count: (SmallResNet(), images(count)),
    "transformer": lambda count: (small_bert(), [tuple(tokens(9).values()) for _ in range(count)]),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def scales(quantized):
    return [tensor for name, tensor in quantized.state_dict().items() if name.endswith(".scale")]


def is_on_gpu(module):
    return all(tensor.is_cuda for tensor in (*module.parameters(), *module.buffers()))


@pytest.fixture
def tf32():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = "none"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_scales_agree_with_the_cpus_under_tf32_and_autocast(dtype, tf32):
    model, batches = SmallResNet(64).to(dtype), [batch.to(dtype) for batch in images(size=32)]
    expected = fxq.quantize(model, batches, effort="fast")
    with torch.autocast("cuda"):
        actual = fxq.quantize(model.cuda(), on_gpu(batches), effort="fast")
    torch.testing.assert_close(scales(actual), scales(expected), rtol=1e-4, atol=0, check_device=False)


@pytest.mark.parametrize(
    "options",
    [{}, {"ranges": "kl"}, {"scheme": "w4a4", "effort": "best", "steps": 5}, {"scheme": "w4a8", "min_sqnr": 35}],
    ids=str,
)
def test_each_effort_stays_on_the_gpu_and_does_as_well_as_on_the_cpu(options, tmp_path):
    model, batches = SmallResNet(), images(8)
    expected, least = model(batches[0]), fxq.quantize(model, batches, **options).sqnr - 3
    with Counting() as counts:
        quantized = fxq.quantize(model.cuda(), on_gpu(batches), **options)
        assert fxq.analyze(quantized, on_gpu(batches), samples=4).layers
    quantized.export(tmp_path / "model.onnx")
    assert is_on_gpu(quantized) and quantized.sqnr > least and not counts.float64
    assert sqnr(expected, run(tmp_path / "model.onnx", batches[0])) > least


def test_a_transformer_goes_from_device_to_device_through_a_file(tmp_path):
    model, batches = CASES["transformer"](8)
    quantized = fxq.quantize(model.cuda(), batches := on_gpu(batches))
    quantized.save(tmp_path / "model.fxq")
    expected, simulated = model(*batches[0])[0], quantized(*batches[0])[0]
    assert sqnr(simulated, fxq.load(tmp_path / "model.fxq").cuda()(*batches[0])[0]) > sqnr(expected, simulated) > 20


def test_gradients_pass_through_a_recurrent_layer():
    model = Lambda(lambda m, x: m.lstm(m.b(m.a(x)))[0], a=mlp(8, 8), b=mlp(8, 8), lstm=nn.LSTM(8, 8, batch_first=True))
    model, batches = model.cuda().eval(), on_gpu(noise(8, 5, 8))
    assert fxq.quantize(model, batches, scheme="w4a8", effort="best", steps=3).sqnr > 20
    with pytest.warns(fxq.AccuracyWarning, match="The worst layers are b"):
        fxq.quantize(model, batches, overrides={"b.*": "w2a2"}, effort="fast")


@pytest.mark.parametrize("options", [{}, {"effort": "fast", "ranges": "mse"}], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_a_batch_of_calibration_takes_few_launches_and_no_wait(case, options):
    model, batches = CASES[case](12)
    model, batches, marks = model.cuda().eval(), on_gpu(batches), []
    with torch.no_grad(), Counting() as forward:
        model(*batches[0]) if case == "transformer" else model(batches[0])

    def marking():
        for batch in batches:
            marks.append((counts.launches, counts.waits))
            yield batch

    with Counting() as counts:
        fxq.quantize(model, marking(), **options)
    launches, waits = (last - first for first, last in zip(marks[3], marks[11], strict=True))
    assert 8 * forward.launches < launches <= 8 * 4 * forward.launches and waits == 0


@needs_hardware
def test_compiled_kernels_give_the_plain_results():
    trainable = fxq.prepare_qat(SmallResNet().cuda(), batches := on_gpu(images()))
    outputs = [call(batches[0]) for call in (trainable, torch.compile(trainable, fullgraph=True))]
    gradients = [torch.autograd.grad(output.square().sum(), list(trainable.model.parameters())) for output in outputs]
    assert sqnr(*outputs) > 40 and sqnr(*gradients) > 30


@needs_hardware
@pytest.mark.parametrize("scheme", ["w8a8", "w8a8-dynamic", "w8", "w4"])
def test_converted_layers_compile(scheme):
    for model, batches in ((mlp(128, 256, 256, 16), noise(32, 128)), (SmallResNet(), images())):
        converted = fxq.quantize(model.cuda(), batches := on_gpu(batches), scheme=scheme, effort="fast").convert()
        assert sqnr(converted(batches[0]), torch.compile(converted, fullgraph=True)(batches[0])) > 35


@needs_hardware
@pytest.mark.parametrize("scales", ["learned", "averaged"])
def test_cuda_sees_no_wait_in_a_training_step(scales):
    trainable = fxq.prepare_qat(SmallResNet().cuda(), batches := on_gpu(images()), scales=scales)
    trainable(batches[0]).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda"):
            trainable(batches[1]).float().square().mean().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert is_on_gpu(trainable) and all(parameter.grad.isfinite().all() for parameter in trainable.parameters())


def test_the_waits_of_a_whole_call_do_not_grow_with_the_batches():
    model, waits = SmallResNet().cuda(), []
    for batches in (on_gpu(images(4)), on_gpu(images(4) * 8)):
        with Counting() as counts:
            fxq.quantize(model, batches, effort="fast")
        waits.append(counts.waits)
    assert waits[1] < 1.1 * waits[0]
