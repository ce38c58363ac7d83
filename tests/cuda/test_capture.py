"""Capture of models whose inputs or layers are not all on one GPU."""

import pytest
import torch
from torch import nn

import fxq
from tests.support import Lambda, mlp, noise, run, sqnr

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(16, 16, batch_first=True), nn.Linear(16, 4)

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        steps, _ = nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], True, total_length=x.shape[1])
        is_real = torch.arange(x.shape[1]) < lengths[:, None]
        return self.head(steps) * is_real.to(x.device)[..., None]


@pytest.mark.parametrize("submodules", [None, ["head"]])
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_lengths_stay_on_the_cpu(device, submodules):
    model, batches = Reader().cuda().eval(), [(x.to(device), torch.randint(1, 6, (8,))) for x in noise(8, 5, 16)]
    quantized, (x, lengths) = fxq.quantize(model, batches, effort="fast", submodules=submodules), batches[0]
    assert sqnr(model(x.cuda(), lengths), quantized(x.cuda(), lengths)) > 25


def test_the_check_against_the_model_runs_with_lengths_on_the_cpu():
    class Remembering(Reader):
        total = 0

        def forward(self, x, lengths):
            self.total += 1
            return super().forward(x, lengths) * self.total

    with pytest.raises(fxq.FxqError, match="keeps state"):
        fxq.quantize(Remembering().cuda(), [(torch.randn(8, 5, 16).cuda(), torch.randint(1, 6, (8,)))])


@needs_two
@pytest.mark.parametrize("order", [("a", "b"), ("b", "a")])
def test_a_model_on_two_gpus_quantizes_and_exports(order, tmp_path):
    layers = {"a": nn.Linear(16, 16, device="cuda:0"), "b": nn.Linear(16, 4, device="cuda:1")}
    model = Lambda(lambda m, x: m.b(m.a(x).relu().to("cuda:1")), **{name: layers[name] for name in order})
    quantized = fxq.quantize(model, batches := [x.cuda() for x in noise(8, 16)])
    quantized.export(tmp_path / "model.onnx")
    expected = model(batches[0]).to("cuda:0")
    assert sqnr(expected, quantized(batches[0])) > 25
    assert sqnr(expected.cpu(), run(tmp_path / "model.onnx", batches[0].cpu())) > 25


@needs_two
def test_a_device_map_over_two_gpus():
    model = pytest.importorskip("accelerate").dispatch_model(mlp(16, 16, 4), {"0": 0, "1": 0, "2": 1})
    quantized = fxq.quantize(model, batches := [x.cuda() for x in noise(8, 16)], effort="fast")
    assert sqnr(model(batches[0]), quantized(batches[0])) > 25
