import json
import re

import pytest
import torch
from torch import nn

import fxq
from tests.support import UNREFINED, Lambda, SmallResNet, check_export, images, mlp, noise, small_bert, sqnr, tokens

pytestmark = pytest.mark.filterwarnings("ignore::fxq.AccuracyWarning")


def sabotaged(kind):
    """Layer 4 meets an outlier that the float result does not depend on."""
    model = mlp(24, 24, 24, 24, 24, 24, 8)
    with torch.no_grad():
        for layer in model[::2]:
            nn.init.kaiming_normal_(layer.weight)
        model[2].weight[0], model[2].bias[0] = 0, 0 if kind == "weights" else 300
        model[4].weight[:, 0] = 40 if kind == "weights" else 0
    return model, noise(8, 24, count=8)


@pytest.mark.parametrize("kind", ["weights", "activations"])
def test_a_sabotaged_layer_is_ranked_first_and_the_advice_helps(kind):
    model, batches = sabotaged(kind)
    quantized = fxq.quantize(model, batches, **UNREFINED)
    report = fxq.analyze(quantized, batches, samples=64)

    assert (report.layers[0].name, report.layers[0].blame, report.overrides) == ("4", kind, {"4": "float"})
    assert report.error.sqnr == pytest.approx(sqnr(model(x := torch.cat(batches)), quantized(x)), abs=0.01)
    assert fxq.quantize(model, batches, overrides=report.overrides, **UNREFINED).sqnr > quantized.sqnr + 10


@pytest.mark.parametrize("kind", ["weights", "activations"])
def test_the_budget_raises_the_sabotaged_layer_alone(kind, path):
    model, batches = sabotaged(kind)
    quantized = fxq.quantize(model, batches, min_sqnr=27, **UNREFINED)
    raised = "Float (for accuracy): 4\n" if kind == "weights" else "Raised to w8 (for accuracy): 4\n"
    assert raised in quantized.summary() and quantized.summary().count("for accuracy") == 1
    check_export(model, quantized, path, torch.cat(batches), least_db=26)


def test_the_error_of_a_layer_alone_is_that_of_quantizing_nothing_else():
    model, batches = mlp(8, 8, 8, 8), noise(8, 8, count=2)
    report = fxq.analyze(fxq.quantize(model, batches, effort="fast"), batches)
    only = fxq.quantize(model, batches, effort="fast", overrides={"0": "float", "4": "float"})
    expected, actual = (call(torch.cat(batches)).flatten().double() for call in (model, only))

    [error] = (layer.alone for layer in report.layers if layer.name == "2")
    assert error.sqnr == pytest.approx(sqnr(expected, actual), abs=0.01)
    assert error.mse == pytest.approx((expected - actual).square().mean().item(), rel=1e-2)
    assert error.cosine == pytest.approx(torch.cosine_similarity(expected, actual, 0).item(), abs=1e-8)


def test_the_share_of_clipped_values():
    quantized = fxq.quantize(mlp(4, 4), [torch.tensor([[0.0, 1, 1, 1]])], effort="fast")
    assert fxq.analyze(quantized, [torch.tensor([[0.0, 1, 1, 2]])]).layers[0].clipped == 0.25


def test_loaded_and_trainable_models_are_analyzed_too(path):
    model, batches = small_bert(), [tokens(9) for _ in range(4)]
    fxq.quantize(model, batches).save(path)
    for quantized in (fxq.load(path), fxq.prepare_qat(model, batches)):
        names = {layer.name for layer in fxq.analyze(quantized, batches).layers}
        assert {name for name, module in model.named_modules() if isinstance(module, nn.Linear)} <= names


def test_a_report_prints_and_saves_as_strict_json(tmp_path):
    report = fxq.analyze(fxq.quantize(SmallResNet(), images(), overrides={"head": "float"}), images())
    report.save(tmp_path / "report.json")
    saved = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)

    assert [layer["name"] for layer in saved["layers"]] == re.findall(r"^(\w+\.\d) ", str(report), re.MULTILINE)
    assert saved["stayed_float"] == {"overridden": ["head"]} and "stem.0: batch_norm of stem.1" in saved["fused"]
    with pytest.raises(fxq.FxqError, match=r"\.html or \.json"):
        report.save(tmp_path / "report.txt")


def test_a_budget_climbs_through_what_the_target_runs(path):
    model, batches = SmallResNet(), images(8)
    wider = fxq.quantize(model, batches, target="qnn", min_sqnr=fxq.quantize(model, batches, target="qnn").sqnr + 2)
    assert "to w8a16" in wider.summary()
    check_export(model, wider, path, batches[0], optimize=False)

    summary = fxq.quantize(model, batches, scheme="w2a8", effort="fast", min_sqnr=40).summary()
    assert "to w8a8" in summary and "Float" not in summary


def test_a_budget_in_the_users_own_metric():
    model, batches = sabotaged("activations")
    x = torch.randn(400, 24)

    def agreement(candidate):
        return (candidate(x).argmax(1) == model(x).argmax(1)).float().mean().item()

    assert agreement(fxq.quantize(model, batches, **UNREFINED)) < 0.9
    assert agreement(fxq.quantize(model, batches, metric=agreement, max_drop=0.05, **UNREFINED)) >= 0.95


def test_a_budget_that_cannot_be_met_gives_the_best_that_was_reached():
    with pytest.raises(fxq.FxqError, match=r"cannot be met.*the best was \d+\.\d dB"):
        fxq.quantize(mlp(8, 8, 8), noise(8, 8), min_sqnr=120)


def test_a_budget_serves_a_model_whose_layers_are_its_own_operations():
    model = Lambda(lambda m, x: (x @ m.a).relu() @ m.b, a=nn.Parameter(torch.randn(8, 8)), b=nn.Parameter(torch.eye(8)))
    plain = fxq.quantize(model, batches := noise(8, 8))
    assert fxq.quantize(model, batches, min_sqnr=plain.sqnr + 1).sqnr >= plain.sqnr + 1
