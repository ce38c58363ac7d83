"""A back end of a user's own: the manual's, and one for weights alone."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import fxq
from fxq import Format, Kernel, Pattern, Scheme
from fxq.cli.main import main
from tests.support import Lambda, mlp, noise, sqnr
from tests.test_docs import DOCS, code_in

[EXAMPLE] = (block for block in code_in(DOCS / "extending.md") if "class Dense" in block)
SOURCE = "import fxq, torch\n" + EXAMPLE.partition("network =")[0]
exec(SOURCE, manual := {})
Dense = manual["Dense"]
W4, W8 = Scheme(Format(4, granularity=16)), Scheme(Format(8, symmetric=True, granularity="channel"))
pytestmark = pytest.mark.filterwarnings("error::fxq.errors.NotRunWarning", "ignore::fxq.AccuracyWarning")


def rounded(constant):
    return (constant.quantizer(constant.producer.inputs[0].value) if constant.quantizer else constant.value).detach()


class Weights(fxq.Backend):
    """A folder of the rounded weights of a chain of linear layers and ReLUs."""

    name = "weights"

    def __init__(self, *kernels):
        self.kernels = [
            *(kernels or [Kernel("packed", Pattern("linear"), schemes=[W4, W8], output="float")]),
            Kernel.FLOAT,
        ]

    def write(self, graph, path):
        layers = [op for op in graph.operations.values() if op.type == "linear"]
        tensors = {f"{i}.{name}": rounded(op[name]) for i, op in enumerate(layers) for name in ("weight", "bias")}
        safetensors.torch.save_file(tensors, path / "weights.safetensors")

    def open(self, path):
        tensors = safetensors.torch.load_file(path / "weights.safetensors")

        def run(inputs):
            [x] = inputs
            for i in range(len(tensors) // 2):
                x = nn.functional.linear(x.relu() if i else x, tensors[f"{i}.weight"], tensors[f"{i}.bias"])
            return [x]

        return run


@pytest.fixture(scope="module")
def case():
    torch.manual_seed(0)
    model, batches = mlp(16, 32, 32, 4), noise(8, 16)
    return model, fxq.quantize(model, batches, target=Dense(), effort="fast"), batches


def formats(quantized):
    layers = (op for op in quantized.graph.operations.values() if op.type in ("conv2d", "linear"))
    return [op["weight"].quantizer and op["weight"].quantizer.format for op in layers]


def test_verify_claims_only_what_it_knows(case, path):
    model, quantized, batches = case
    quantized.export(path)
    found, x = fxq.verify(quantized, path, batches), torch.cat(batches)
    assert found and found.sqnr == pytest.approx(sqnr(model(x), Dense().open(path)([x])[0]), abs=0.01)
    assert found.latency_ms and found.float_latency_ms is None and "integers" not in str(found)


def test_a_loaded_model_asks_for_its_back_end_and_then_writes_the_same(case, tmp_path):
    _, quantized, batches = case
    quantized.save(tmp_path / "saved.fxq")
    loaded = fxq.load(tmp_path / "saved.fxq")
    with pytest.raises(fxq.FxqError, match="to your back end 'dense'"):
        loaded.export(tmp_path / "loaded.npz")
    loaded.target = Dense()
    loaded.export(tmp_path / "loaded.npz")
    assert not fxq.verify(quantized, tmp_path / "loaded.npz", batches).is_wrong


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: [x * 1.2], "compute 'output' wrongly"),
        (lambda x: [x.T], "wrongly"),
        (lambda x: [x * torch.nan], "wrongly"),
        (lambda x: [x, x], "2 outputs"),
        (lambda x: x, "a list"),
        (lambda x: [x.view(2, 4)], r"fails for input\[1, 16\]"),
    ],
)
def test_a_wrong_file_is_refused_and_the_old_one_stays(case, spoil, message, path, monkeypatch):
    _, quantized, batches = case
    path.write_text("old")
    monkeypatch.setattr(Dense, "open", lambda *args, right=Dense.open: lambda xs: spoil(right(*args)(xs)[0]))
    with pytest.raises(fxq.FxqError, match=message):
        quantized.export(path)
    assert list(path.parent.iterdir()) == [path] and path.read_text() == "old"
    quantized.export(path, check=False)
    assert "wrongly" not in message or fxq.verify(quantized, path, batches).first_divergence == "output"


def test_a_model_that_write_misreads_is_refused(path):
    model = Lambda(lambda m, x: m.b(m.a(m.a(x).relu())), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    fxq.quantize(model, noise(8, 8), target=Dense(), effort="fast").export(path)
    model.function = lambda m, x: (m.a(x), m.b(x))
    with pytest.raises(fxq.FxqError, match="Nothing was written"):
        fxq.quantize(model, noise(8, 8), target=Dense(), effort="fast").export(path)


def test_an_option_that_write_lacks_and_a_write_that_does_nothing_are_refused(case, path, monkeypatch):
    with pytest.raises(fxq.FxqError, match=r"takes no option 'opset'.*'compress'"):
        case[1].export(path, opset=13)
    monkeypatch.setattr(Dense, "write", lambda self, graph, path: None)
    with pytest.raises(fxq.FxqError, match="wrote nothing"):
        case[1].export(path)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Sequential(nn.Linear(8, 8), nn.Tanh()), {}, "cannot run .*tanh"),
        (mlp(8, 8, 8), {"overrides": {"0": "float"}}, "cannot run .*linear"),
        (mlp(8, 8), {"scheme": "w4"}, "nearest that it can is 'w8a8'"),
        (mlp(8, 8), {"scheme": Scheme(Format(8), Format(8))}, "needs weights int8"),
    ],
)
def test_what_it_cannot_run_is_refused(model, options, message):
    with pytest.raises(fxq.FxqError, match=message):
        fxq.quantize(model, noise(8, 8), target=Dense(), **options)


def test_a_trained_model_exports(case, path):
    model, _, batches = case
    trainable = fxq.prepare_qat(model, batches, target=Dense(), effort="fast")
    trainable(batches[0]).square().mean().backward()
    torch.optim.SGD(trainable.parameters(), lr=0.01).step()
    trainable.eval().export(path)
    assert sqnr(trainable(batches[0]), Dense().open(path)(batches[:1])[0]) > 40


def test_weights_alone_go_into_a_folder_as_overrides_say(tmp_path):
    model, batches = mlp(32, 32, 32, 32, 4), noise(8, 32)
    quantized = fxq.quantize(model, batches, target=Weights(), scheme="w4", overrides={"4": "float"})
    assert formats(quantized) == [W8.weights, W4.weights, None, W8.weights]
    quantized.export(f"{tmp_path}/out/")
    found = fxq.verify(quantized, tmp_path / "out", batches)
    assert not found.is_wrong and found.agreement > 100 and found.float_latency_ms and found.megabytes


def test_each_layer_takes_the_narrowest_formats_that_its_kernel_lists():
    coarse = Scheme(Format(8, symmetric=True))
    backend = Weights(
        Kernel("conv", Pattern("conv2d"), schemes=[W4, coarse], output="float"),
        Kernel("packed", Pattern("linear"), schemes=[W4], output="float"),
    )
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1), nn.Flatten(), nn.Linear(64, 4))
    quantized = fxq.quantize(model, noise(8, 3, 4, 4), target=backend, scheme="w4", effort="fast")
    assert formats(quantized) == [coarse.weights, coarse.weights, W4.weights]


def test_the_command_line_takes_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chip.py").write_text(SOURCE + "backend = Dense()\nnetwork = lambda: torch.nn.Linear(16, 4)\n")
    np.save("rows.npy", torch.randn(32, 16).numpy())
    common = ["--data", "rows.npy", "--target", "chip.py:backend"]
    quantize = ["quantize", "chip.py:network", *common, "--effort", "fast", "-o", "out.npz", "--save", "out.fxq"]
    assert main(quantize) == main(quantize) == main(["verify", "out.fxq", "out.npz", *common]) == 0
    assert "Latency in dense" in capsys.readouterr().out
    assert main([*quantize, "--opset", "13"]) == 1
    np.savez("mine.npz", notes=np.ones(3))
    assert main([*quantize, "--save", "mine.npz"]) == 1


def test_a_target_that_writes_a_file_refuses_a_folder_by_its_name(tmp_path):
    quantized = fxq.quantize(mlp(16, 4), noise(8, 16), target="pytorch", effort="fast")
    with pytest.raises(fxq.FxqError, match=f"Cannot write {tmp_path}: it is a folder"):
        quantized.export(tmp_path)
