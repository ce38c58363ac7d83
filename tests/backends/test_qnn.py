"""Files on Qualcomm's simulator of the NPU, which must take every node."""

import functools

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxq
from fxq.backends.qnn import simulator
from tests.backends.rules import File
from tests.support import Lambda, SmallResNet, images, mlp, noise, small_bert, sqnr, tokens

qnn = pytest.importorskip("onnxruntime_qnn")
pytestmark = pytest.mark.skipif(not simulator.is_installed(), reason="it needs Linux on x86-64")
exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)
CHIPS = {"qnn-int": 30, "qnn": 57}


def on_npu(path, target, *inputs):
    def devices():
        return [device for device in onnxruntime.get_ep_devices() if device.ep_name == qnn.EP_NAME]

    if not devices():
        onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    settings = {"backend_path": qnn.get_qnn_htp_path(), "soc_model": str(CHIPS[target])}
    options.add_provider_for_devices(devices(), settings | {"offload_graph_io_quantization": "0"})
    session = onnxruntime.InferenceSession(path, options, enable_fallback=False)
    batch = {own.name: tensor.numpy() for own, tensor in zip(session.get_inputs(), inputs, strict=True)}
    return torch.from_numpy(session.run(None, batch)[0])


@torch.no_grad()
def check(model, quantized, path, *inputs, least_db):
    quantized.export(path)
    wanted, actual = model(*inputs), on_npu(path, quantized.target, *inputs)
    assert sqnr(wanted, actual) > max(least_db, sqnr(wanted, quantized(*inputs)) - 2)


class Sentences(nn.Module):
    """The mean of a BERT's real tokens."""

    def __init__(self, **settings):
        super().__init__()
        self.bert = small_bert(**settings)
        self.eval()

    def forward(self, input_ids, attention_mask):
        states = self.bert(input_ids, attention_mask).last_hidden_state
        mask = attention_mask.unsqueeze(-1).to(states.dtype)
        return F.normalize((states * mask).sum(1) / mask.sum(1).clamp(min=1e-9))


def texts(real):
    mask = (torch.arange(16) < real).long().expand(2, -1).contiguous()
    return torch.randint(1, 100, (2, 16)) * mask, mask


@pytest.mark.parametrize(
    ("target", "scheme", "attention", "least_db"),
    [
        ("qnn-int", "w8a16", "sdpa", 27),
        exhaustive("qnn-int", "w8a8", "eager", 20),
        exhaustive("qnn-int", "w4a16", "sdpa", 12),
        exhaustive("qnn", "w8a16", "eager", 27),
    ],
)
def test_a_bert_runs_whole_on_texts_longer_than_calibration_saw(target, scheme, attention, least_db, path):
    model, batches = Sentences(attn_implementation=attention), [texts(real) for real in (2, 3, 4, 5) * 3]
    quantized = fxq.quantize(model, batches, target=target, scheme=scheme, effort="fast")
    check(model, quantized, path, *texts(14), least_db=least_db)


@pytest.mark.parametrize(("scheme", "least_db"), [("w4a8", 18), exhaustive("w8a8", 30), exhaustive("w4a16", 18)])
def test_a_cnn_runs_whole(scheme, least_db, path):
    model, batches = SmallResNet(), images()
    check(model, fxq.quantize(model, batches, target="qnn-int", scheme=scheme), path, batches[0], least_db=least_db)
    assert (onnx.TensorProto.INT4 in {own.data_type for own in File(path).stored.values()}) == scheme.startswith("w4")


GAINS = torch.linspace(-2, 2, 8).view(8, 1, 1)
FUNCTIONS = {
    **{name: getattr(F, name) for name in ("elu", "gelu", "hardsigmoid", "hardswish", "leaky_relu", "silu")},
    **{name: getattr(torch, name) for name in ("abs", "cos", "exp", "neg", "sin", "tanh")},
    "amax": lambda x: x - x.amax(1, keepdim=True),
    "argmax": lambda x: x * (x[:, :1] - x[:, 1:2]) * x[:, :2].argmax(1, keepdim=True),  # zero where a tie may flip
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "causal attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "clamp": lambda x: x.clamp(0.1, 0.5),
    "clamp after a pool": lambda x: F.relu6(F.max_pool2d(x, 2)),
    "comparison": lambda x: torch.where(x > 0.1, x, x / 2),
    "constants": lambda x: 1 - (x.relu() * GAINS + GAINS),
    "copies": lambda x: x[:, :, :1].expand_as(x).repeat(1, 1, 2, 1)[:, :, [0, -1, 2]],
    "grouped attention": lambda x: F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:4], enable_gqa=True),
    "layer norm": lambda x: F.layer_norm(x, (6,)),
    "log softmax": lambda x: x.log_softmax(-1),
    "maximum": lambda x: torch.maximum(x, x.mT),
    "pools": lambda x: F.avg_pool2d(x, 3, 1, 1) + F.adaptive_avg_pool1d(x.flatten(2), 1)[..., None],
    "prelu": nn.PReLU(8),
    "rms norm": lambda x: x * (x.pow(2).mean(1, keepdim=True) + 1e-2).rsqrt(),
    "roll": lambda x: x.roll((1, -2), (2, 3)),
    "shift of zero": nn.Sequential(nn.MaxPool2d(2), nn.BatchNorm2d(8), nn.ReLU()).eval(),
    "softmax": lambda x: x.softmax(1),
    "stack": lambda x: torch.stack([x, x.tanh()], 2).flatten(2, 3),
    "strided depthwise": nn.Conv2d(8, 8, 5, stride=2, padding=2, groups=8),
    "tanh gelu": lambda x: 0.5 * x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x.pow(3)))),
    "transposed groups": nn.ConvTranspose2d(8, 8, 3, groups=2),
}


def between_convolutions(function):
    return Lambda(lambda m, x: m.b(m.f(m.a(x))), a=nn.Conv2d(3, 8, 3), b=nn.Conv2d(8, 4, 1), f=function)


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        (pytest.param if (name, scheme) == ("hardsigmoid", "w8a16") else exhaustive)(name, scheme)
        for name in FUNCTIONS
        for scheme in ("w8a8", "w8a16")
    ],
)
def test_operators_run_on_integers(name, scheme, path):
    model, batches = between_convolutions(FUNCTIONS[name]), noise(2, 3, 8, 8)
    quantized = fxq.quantize(model, batches, target="qnn-int", scheme=scheme, effort="fast")
    check(model, quantized, path, batches[0], least_db=35 if scheme == "w8a16" else 22)


def test_a_narrow_signal_and_a_pruned_channel_are_rescaled_rightly(path):
    model, batches = mlp(64, 32), noise(8, 64)
    with torch.no_grad():
        model[0].bias[:2], model[0].weight[2] = torch.tensor([200, -200]), 0
    fxq.quantize(model, batches, target="qnn-int", scheme="w8a16", effort="fast").export(path)
    assert sqnr(model(batches[0])[:, 2:], on_npu(path, "qnn-int", batches[0])[:, 2:]) > 38


@pytest.mark.parametrize(
    ("target", "own", "before"), [("qnn-int", 2, 0), exhaustive("qnn", 2, 0), exhaustive("qnn-int", 0, (1, 2, 1, 2))]
)
def test_a_strided_depthwise_filter_pads_with_zeros(target, own, before, path):
    pads, depthwise = [nn.ZeroPad2d(before)] * bool(before), nn.Conv2d(32, 32, 5, 2, own, groups=32)
    model = nn.Sequential(nn.Conv2d(3, 32, 1), nn.Hardswish(), *pads, depthwise).eval()
    batches = noise(1, 3, 14, 14)
    quantized = fxq.quantize(model, batches, target=target, scheme="w8a16", effort="fast")
    quantized.export(path)
    assert sqnr(quantized(batches[0]), on_npu(path, target, batches[0])) > 60


@pytest.mark.parametrize("build", [lambda: nn.Conv1d(8, 64, 1), exhaustive(lambda: nn.Linear(8, 64))])
def test_a_quiet_input_shifts_no_channel_by_over_half_a_unit_of_the_sum(build, path):
    layer, batches = build(), noise(64, 8, 8)
    loud = torch.zeros_like(batches[0]).index_fill(0, torch.tensor(0), 300)
    with torch.no_grad():
        layer.weight -= layer.weight.mean(1, keepdim=True)  # the loud sample widens only the input's range
    quantized = fxq.quantize(layer, [*batches, loud], target="qnn-int", scheme="w8a16", effort="fast", ranges="minmax")
    quantized.export(path)
    errors = on_npu(path, "qnn-int", batches[0]) - quantized(batches[0])
    shifts = errors.movedim(list(errors.shape[1:]).index(64) + 1, 0).flatten(1).mean(1)
    units = 256 * (300 / 2**16) * layer.weight.flatten(1).abs().amax(1) / 127
    assert 0.1 < (shifts / units).abs().max() < 0.6


@pytest.mark.parametrize("shape", [(1, 16, 32), exhaustive((16, 32)), exhaustive((2, 1, 16, 32))])
def test_a_norm_of_16_rows_feeds_a_product(shape, path):
    model, batches = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32)), noise(*shape)
    quantized = fxq.quantize(model, batches, target="qnn-int", scheme="w8a16", effort="fast")
    check(model, quantized, path, batches[0], least_db=40)


def test_a_softmax_takes_scores_that_are_nearly_alike(path):
    model = Lambda(lambda m, x: m.out((x @ x.mT / 1000).softmax(-1) @ x), out=nn.Linear(8, 8, bias=False))
    batches = noise(1, 17, 8)
    quantized = fxq.quantize(model, batches, target="qnn-int", scheme="w8a16", effort="fast")
    check(model, quantized, path, batches[0], least_db=30)


@pytest.mark.parametrize("constant", [-1e4, exhaustive(-torch.inf), exhaustive(torch.finfo(torch.float32).min)])
def test_a_mask_does_not_ruin_a_range(constant, path):
    def attend(m, x):
        scores = (m.query(x) @ x.mT).masked_fill(torch.ones(8, 8).triu(1).bool(), constant)
        return m.out(scores.softmax(-1) @ x)

    model, batches = Lambda(attend, query=nn.Linear(16, 16), out=nn.Linear(16, 16)), noise(2, 8, 16)
    check(model, fxq.quantize(model, batches, target="qnn-int", effort="fast"), path, batches[0], least_db=26)


def test_float16_adds_positions_rightly_to_a_batch(path):
    model = Lambda(
        lambda m, x: m.out(m.norm(m.first(x) + m.positions)),
        first=nn.Linear(32, 32),
        positions=nn.Parameter(torch.randn(1, 12, 32)),
        norm=nn.LayerNorm(32),
        out=nn.Linear(32, 8),
    )
    quantized = fxq.quantize(model, batches := noise(2, 12, 32), target="qnn", overrides={"first": "float"})
    assert quantized.graph.plan["add"].kernel is None
    check(model, quantized, path, batches[0], least_db=30)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [(torch.erf, {}, r"cannot run .*\(erf at "), (torch.tanh, {"overrides": {"b": "float"}}, "b .*overrid")],
)
def test_what_needs_float_is_refused_before_calibration(function, options, message):
    def batches():
        yield torch.randn(2, 3, 8, 8)
        raise AssertionError("calibration went on")

    with pytest.raises(fxq.FxqError, match=message):
        fxq.quantize(between_convolutions(function), batches(), target="qnn-int", **options)


def test_verify_runs_the_simulator_and_names_what_falls_back(path):
    quantized = fxq.quantize(between_convolutions(torch.erf), batches := noise(2, 3, 8, 8), target="qnn", effort="fast")
    quantized.export(path)
    found = fxq.verify(quantized, path, batches, samples=2)
    assert "simulator" in found.runtime and found.integer_kernels["Conv"] == 2 and found.latency_ms is None
    assert not found and not found.is_wrong and len(found.fallbacks) == 1 and "(Erf)" in found.verdict


def with_an_outlier():
    """After the second layer, one channel dwarfs the others. No scale passes through ELU to even that out."""
    model = nn.Sequential(*(own for _ in range(5) for own in (nn.Linear(16, 16), nn.ELU()))).eval()
    with torch.no_grad():
        model[2].bias[0], model[4].weight[:, 0] = 300, 0
    return model


@pytest.mark.parametrize("options", [{"effort": "fast", "min_sqnr": 30}, exhaustive({})])
def test_only_sensitive_layers_get_16_bits(options, path):
    model, batches = with_an_outlier(), noise(8, 16, count=8)
    quantized = fxq.quantize(model, batches, target="qnn-int", **options)
    layers = (op for op in quantized.graph.operations.values() if op.type == "linear")
    assert [op["input"].quantizer.format.bits for op in layers] == [8, 16, 16, 8, 8]
    check(model, quantized, path, batches[0], least_db=28)


@pytest.mark.parametrize("target", [exhaustive("qnn"), exhaustive("qnn-int")])
def test_a_trained_cnn_runs(target, path):
    model, batches = SmallResNet(), images()
    check(model, fxq.prepare_qat(model, batches, target=target).eval(), path, batches[0], least_db=28)


@pytest.mark.exhaustive
def test_a_bert_prepared_for_training_runs_with_float16(path):
    model, batches = Sentences(), [tuple(tokens(16, 2).values()) for _ in range(4)]
    check(model, fxq.prepare_qat(model, batches, target="qnn", scheme="w8a16").eval(), path, *batches[0], least_db=28)
