import inspect
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxq
from tests.support import Lambda, SmallResNet, check_export, images, mlp, noise, sqnr


def test_leaves_the_model_untouched_and_keeps_its_signature():
    model, batches = SmallResNet().train(), images()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    quantized = fxq.quantize(model, batches)

    assert model.training and sqnr(before, dict(model.state_dict())) == torch.inf
    assert list(inspect.signature(quantized.forward).parameters) == ["image"]
    assert sqnr(model.eval()(batches[0]), quantized(image=batches[0])) == pytest.approx(quantized.sqnr, abs=3)


def test_a_cache_that_forward_fills_is_left_as_it_was():
    class Cached(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.cache.setdefault("ramp", torch.arange(3.0))

    model, batches = Cached(6, 3), noise(8, 6)
    model.cache = {}
    quantized = fxq.quantize(model, batches, effort="fast")
    assert not model.cache and sqnr(model(batches[0]), quantized(batches[0])) > 35


@pytest.mark.parametrize(
    "wrap",
    [
        iter,
        lambda batches: [x.double().numpy() for x in batches],
        lambda batches: [{"input": x, "labels": torch.zeros(8)} for x in batches],
        lambda batches: DataLoader(TensorDataset(torch.cat(batches), torch.arange(32)), batch_size=8),
        torch.cat,
    ],
)
def test_every_kind_of_batches_gives_the_same_model(wrap):
    model, batches = mlp(6, 8, 3), noise(8, 6)
    plain, wrapped = (fxq.quantize(model, given, effort="fast") for given in (batches, wrap(batches)))
    torch.testing.assert_close(plain(batches[0]), wrapped(batches[0]))


def test_a_trailing_item_is_dropped_only_if_it_is_plainly_labels():
    class Masked(nn.Linear):
        def forward(self, x, mask=None):
            return super().forward(x if mask is None else x * mask)

    model, x = Masked(6, 3), torch.randn(8, 6)
    assert list(fxq.quantize(model, [(x, torch.arange(8))]).graph.inputs) == ["x"]
    assert "optional parameter 'mask'" in fxq.quantize(model, [(x, torch.ones(8, 6))]).summary()
    assert list(fxq.quantize(model, [(x, torch.ones(8, 6))], inputs=lambda batch: batch[0]).graph.inputs) == ["x"]


@pytest.mark.parametrize(
    "capture",
    [
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.export.export(model, (x,)),
        lambda model, x: torch.export.export(model, (x,)).module(),
        fxq.trace,
    ],
)
def test_takes_models_that_are_already_captured(capture, path):
    model, batches = SmallResNet(), images()
    check_export(model, fxq.quantize(capture(model, batches[0]), batches, effort="fast"), path, batches[0])


def test_an_axis_that_differs_between_batches_becomes_dynamic(path):
    model = SmallResNet()
    quantized = fxq.quantize(model, iter([*images(8, size=8), *images(8, size=10)]))
    check_export(model, quantized, path, images(1, size=13)[0])


def with_value(value):
    batches = noise(8, 6)
    batches[2][1, 1] = value
    return batches


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "no batches"),
        (with_value(torch.nan), {}, "NaN in the input 'input', first in batch 2"),
        (with_value(torch.inf), {}, "infinity in the input 'input'"),
        (noise(8, 7), {}, "does not fit the model"),
        ([*noise(8, 6), torch.randn(8, 7)], {}, "batch 4"),
        ([{"x": torch.randn(8, 6)}], {}, "cannot take 'x'"),
        (noise(8, 6), {"efort": "fast"}, "Valid: .*effort"),
        (noise(8, 6), {"effort": "quick"}, "fast, balanced, best"),
        (noise(8, 6), {"scheme": "int8"}, "w8a8"),
        (noise(8, 6), {"ranges": "entropy"}, "percentile"),
        (noise(8, 6), {"target": "tpu"}, "onnxruntime"),
        (noise(8, 6), {"device": "abacus"}, "Cannot use device"),
        (noise(8, 6), {"steps": 5}, "effort='best'"),
        (noise(8, 6), {"overrides": {"*": "float"}}, "nothing to quantize"),
    ],
)
def test_refusals_name_the_cause(batches, options, message):
    with pytest.raises(fxq.FxqError, match=message):
        fxq.quantize(mlp(6, 8, 3), batches, **options)


def test_refuses_a_model_without_layers_or_with_nan_weights():
    with pytest.raises(fxq.FxqError, match="nothing to quantize"):
        fxq.quantize(nn.ReLU(), noise(8, 6))
    model = mlp(6, 8, 3)
    model[2].weight.data[0, 0] = torch.nan
    with pytest.raises(fxq.FxqError, match=r"'2\.weight'.*NaN"):
        fxq.quantize(model, noise(8, 6))


def test_control_flow_on_data_is_refused_with_its_line():
    model = Lambda(lambda m, x: m.fc(x) if x.sum() > 0 else -x, fc=nn.Linear(6, 6))
    with pytest.raises(fxq.FxqError, match=r"test_api\.py:\d+ .*x\.sum\(\) > 0.*submodules="):
        fxq.quantize(model, noise(8, 6))


def test_warns_of_a_bad_result_and_names_the_worst_layer():
    with pytest.warns(fxq.AccuracyWarning, match=r"worst layers are 2 \(.*overrides=") as caught:
        quantized = fxq.quantize(mlp(32, 32, 32, 32), noise(8, 32), effort="fast", overrides={"2": "w2a2"})
    assert quantized.sqnr < 15
    assert caught.pop(fxq.AccuracyWarning).filename == __file__


def test_import_and_help_do_not_load_pytorch():
    program = "import sys, fxq, fxq.cli.main; assert 'torch' not in sys.modules; fxq.cli.main.main(['--help'])"
    assert (
        "quantize" in subprocess.run([sys.executable, "-c", program], check=True, capture_output=True).stdout.decode()
    )
