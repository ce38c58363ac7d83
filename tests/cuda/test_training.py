"""Training and conversion on a GPU. `scripts/check-gpu` runs these."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fxq
from tests.support import Lambda, SmallResNet, images, mlp, noise, run, small_bert, sqnr, tokens

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Launches(TorchDispatchMode):
    """Counts the operators that compute, and those whose result the host waits for."""

    count = waits = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += not operator.is_view and not operator._opname.startswith(("empty", "_unsafe_view"))
        self.waits += operator._opname in ("_local_scalar_dense", "nonzero", "equal")
        return operator(*args, **kwargs or {})


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return model


def on_gpu(batches):
    return [batch.cuda() for batch in batches]


def test_a_step_takes_few_launches_and_no_wait():
    blocks = (nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU()) for _ in range(6))
    model, batches = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(192, 4)).cuda(), on_gpu(images())
    counts = []
    for net in (model, fxq.prepare_qat(model, batches, effort="fast")):
        with Launches() as launches:
            net(batches[0]).square().mean().backward()
        counts.append(launches.count)
    assert counts[1] <= 3 * counts[0] and not launches.waits


@pytest.mark.parametrize("options", [{}, {"scales": "averaged", "batch_norm": "updated"}])
def test_a_run_follows_the_cpus_and_resumes_exports_and_converts(options, tmp_path):
    model, batches = SmallResNet(), images()
    on_cpu = fxq.prepare_qat(model, batches, **options)
    trainable = fxq.prepare_qat(model, batches[:2], device="cuda", **options)
    trainable.load_state_dict(on_cpu.state_dict())
    train(on_cpu, batches), train(trainable, on_gpu(batches))
    x = batches[0].cuda()
    expected = trainable.eval()(x)
    assert sqnr(on_cpu.eval()(batches[0]).cuda(), expected) > 35

    torch.save(trainable.state_dict(), tmp_path / "checkpoint.pt")
    resumed = fxq.prepare_qat(model.cuda(), on_gpu(batches), **options).eval()
    resumed.load_state_dict(torch.load(tmp_path / "checkpoint.pt", map_location="cpu"))
    resumed.export(tmp_path / "model.onnx")
    assert resumed(x).equal(expected)
    assert sqnr(expected, run(tmp_path / "model.onnx", batches[0])[0].cuda()) > 35
    assert sqnr(expected, resumed.convert()(x)) > 35


def test_a_transformer_trains_under_autocast_and_converts():
    batches = [{name: tensor.cuda() for name, tensor in tokens(9).items()} for _ in range(4)]
    trainable, gradients = fxq.prepare_qat(small_bert().cuda(), batches), []
    trainable.model.eval()  # no dropout
    for enabled in (False, True):
        with torch.autocast("cuda", torch.bfloat16, enabled):
            loss = trainable(**batches[0]).pooler_output.float().square().sum()
        gradients.append(torch.autograd.grad(loss, list(trainable.model.parameters())))
    assert sqnr(*gradients) > 15
    converted = trainable.eval().convert()
    with torch.autocast("cuda"):
        actual = converted(**batches[0])[0]
    assert sqnr(trainable(**batches[0])[0], actual) > 25


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("scales", ["learned", "averaged"])
def test_a_model_on_two_gpus_trains_where_it_is(scales, tmp_path):
    def forward(m, x):
        x = m.a(x).relu_()
        return m.b(x.to("cuda:1") + 1) + m.c(x).to("cuda:1")

    model = Lambda(forward, a=mlp(6, 8, 8).to("cuda:0"), b=mlp(8, 8, 3).to("cuda:1"), c=mlp(8, 3).to("cuda:0"))
    trainable = train(fxq.prepare_qat(model, batches := on_gpu(inputs := noise(32, 6)), scales=scales), batches).eval()
    trainable.export(tmp_path / "model.onnx")
    actual = trainable(batches[0])
    assert actual.device == trainable.quantizers.b_0_weight.offsets.device == model.b[0].weight.device
    assert sqnr(model(batches[0]), actual) > 25
    assert sqnr(actual, run(tmp_path / "model.onnx", inputs[0])[0].to(actual.device)) > 40


def test_lengths_stay_on_the_cpu():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.lstm = nn.Conv1d(5, 5, 1), nn.LSTM(8, 8, batch_first=True)

        def forward(self, x, lengths):
            packed = nn.utils.rnn.pack_padded_sequence(self.first(x).relu_(), lengths, True, enforce_sorted=False)
            return nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], True, total_length=x.shape[1])[0]

    model, batches = Reader().cuda(), [(x.cuda(), torch.randint(1, 6, (8,))) for x in noise(8, 5, 8)]
    trainable = fxq.prepare_qat(model, batches, effort="fast")
    trainable(*batches[0]).sum().backward()
    assert all(sqnr(model(*batches[0]), net(*batches[0])) > 25 for net in (trainable.eval(), trainable.convert()))


@pytest.mark.parametrize("scheme", ["w8a8", "w8a8-dynamic", "w8"])
def test_a_converted_model_ignores_autocast_and_never_waits(scheme):
    for model, batches in ((mlp(512, 10), on_gpu(noise(8, 512))), (SmallResNet(), on_gpu(images()))):
        converted = fxq.quantize(model.cuda(), batches, scheme=scheme, effort="fast").convert()
        expected = converted(batches[0])
        with torch.autocast("cuda"), Launches() as launches:
            actual = converted(batches[0])
        assert actual.equal(expected) and sqnr(model(batches[0]), actual) > 25 and not launches.waits
