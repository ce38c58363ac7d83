"""The allocator: a floor on accuracy, no loss of speed, and a size."""

import pytest
import torch
from torch import nn

import fxq
from fxq.errors import SpeedWarning
from fxq.execution.batches import Batch
from fxq.execution.executor import Executor
from fxq.execution.gains import predicted_noise
from fxq.execution.meter import decibels
from tests.support import Lambda, check_export, images, kernels, mlp, noise, sqnr


def bits(quantized, port):
    """By module; 32 for float."""
    layers = (op for op in quantized.graph.operations.values() if op.type in ("linear", "conv2d"))
    found = {op.module: op[port].quantizer for op in layers}
    return {
        name: 32 if q is None or (port == "input" and q.format.block) else q.format.bits for name, q in found.items()
    }


def with_loud_terms(*loud, depth=9):
    """Before each layer in `loud`, all channels get a large term, which that layer cancels."""

    def forward(net, x):
        for index, layer in enumerate(net.layers):
            x = layer(x + 40 * x.mean(1, keepdim=True).sin() * 4 if index in loud else x)
        return x

    model = Lambda(forward, layers=nn.ModuleList(nn.Linear(32, 32, bias=False) for _ in range(depth))).eval()
    with torch.no_grad():
        for index, layer in enumerate(model.layers):
            signs = torch.stack([torch.randperm(32) % 2 - 0.5 for _ in range(32)])
            layer.weight.copy_(signs / 2.8 if index in loud else nn.init.orthogonal_(layer.weight))
    return model


def of_round_trips(activation):
    layers = [layer for _ in range(3) for layer in (nn.Conv2d(8, 8, 1), activation())]
    return nn.Sequential(nn.Conv2d(3, 8, 1), *layers).eval()


def test_the_floor_raises_all_the_layers_that_it_needs_and_no_other():
    model, [unseen, *seen] = with_loud_terms(1, 3, 5, 6, 8), noise(32, 32, count=9)
    quantized = fxq.quantize(model, seen)
    assert sqnr(model(unseen), quantized(unseen)) > 19
    assert {name for name, width in bits(quantized, "input").items() if width > 8} == {
        f"layers.{i}" for i in (1, 3, 5, 6, 8)
    }
    assert "Raised to w8 (for accuracy): layers.1" in quantized.summary()


def test_min_sqnr_also_lowers_the_floor():
    model, batches = with_loud_terms(4), noise(32, 32, count=8)
    with pytest.warns(fxq.AccuracyWarning):
        assert set(bits(fxq.quantize(model, batches, min_sqnr=0), "input").values()) == {8}


def test_a_stricter_goal_lowers_no_layer():
    model, batches = mlp(32, 64, 64, 64, 64, 32), noise(32, 32, count=8)
    results = [fxq.quantize(model, batches, scheme="w4a8", effort="fast", min_sqnr=db) for db in (30, 38, 44)]
    for port in ("input", "weight"):
        widths = [bits(quantized, port) for quantized in results]
        assert all(sorted(by_goal := [each[name] for each in widths]) == by_goal for name in widths[0])
    assert bits(results[0], "weight") != bits(results[2], "weight")


def test_where_integer_activations_do_not_pay_the_default_keeps_only_integer_weights(path):
    model, batches = of_round_trips(nn.Softplus), images(2, size=128)
    quantized = fxq.quantize(model, batches, effort="fast")
    assert set(bits(quantized, "input").values()) == {32} and set(bits(quantized, "weight").values()) == {8}
    check_export(model, quantized, path, batches[0], least_db=30)
    assert not {"QuantizeLinear", "DequantizeLinear"} & set(kernels(path))


def test_a_named_scheme_is_kept_and_warns_that_it_will_be_no_faster():
    with pytest.warns(SpeedWarning, match="no faster"):
        slow = fxq.quantize(of_round_trips(nn.Softplus), images(1, size=128), scheme="w8a8", effort="fast")
    assert set(bits(slow, "input").values()) == {8} and "Round trip to float for softplus, 2 x" in slow.summary()


def test_dense_convolutions_and_tiny_models_keep_the_plain_scheme():
    dense = nn.Sequential(nn.Conv2d(3, 64, 3), *(m for _ in range(3) for m in (nn.ReLU(), nn.Conv2d(64, 64, 3)))).eval()
    for model, batches in ((dense, images(1, size=48)), (of_round_trips(nn.Softplus), images(1))):
        assert set(bits(fxq.quantize(model, batches, effort="fast"), "input").values()) == {8}


def test_the_default_leaves_a_heads_input_float_where_that_costs_no_speed(path):
    body = [nn.Conv2d(3, 64, 3), *(m for _ in range(3) for m in (nn.ReLU(), nn.Conv2d(64, 64, 3)))]
    model = nn.Sequential(
        *body, nn.Conv2d(64, 64, 1, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    ).eval()
    quantized = fxq.quantize(model, batches := images(1, size=96), effort="fast")
    assert [*bits(quantized, "input").values()] == [*[8] * 5, 32] and set(bits(quantized, "weight").values()) == {8}
    check_export(model, quantized, path, batches[0], least_db=25)
    assert set(bits(fxq.quantize(model, batches, scheme="w8a8", effort="fast"), "input").values()) == {8}


def test_the_sums_after_a_float_layer_stay_on_integers(path):
    def forward(net, x):
        x = net.stem(x).relu()
        for conv in net.blocks:
            x = (conv(x) + x).relu()
        return net.last(x)

    blocks = nn.ModuleList(nn.Conv2d(8, 8, 1) for _ in range(3))
    model = Lambda(forward, stem=nn.Conv2d(3, 8, 1), blocks=blocks, last=nn.Conv2d(8, 8, 1)).eval()
    quantized = fxq.quantize(model, batches := images(), overrides={"stem": "float"})
    check_export(model, quantized, path, batches[0], least_db=25)
    assert "QLinearAdd" in kernels(path) and "Add" not in kernels(path)


def test_noise_is_predicted_for_a_quantized_constant_of_one_value():
    layers = {"first": nn.Linear(8, 8), "last": nn.Linear(8, 8), "gain": nn.Parameter(torch.tensor([3.0]))}
    model = Lambda(lambda net, x: net.last(net.first(x).tanh() * net.gain + x), **layers)
    graph = fxq.quantize(model, batches := noise(16, 8), target="qnn-int", effort="fast").graph
    [constant] = (op.quantizer for op in graph.operations.values() if op.quantizer and op.output.shape == (1,))
    assert constant in predicted_noise(graph, [Batch((batches[0],))])


def test_predicted_noise_knows_that_gptq_makes_errors_cancel():
    mixing, model = torch.randn(4, 128), mlp(128, 256)
    batches = [x @ mixing for x in noise(32, 4, count=8)]
    graph = fxq.quantize(model, batches, scheme="w8", effort="fast", passes=["gptq"]).graph
    weights, x = graph.operations["_0_linear"]["weight"].quantizer, batches[0]
    [alone] = Executor(graph, quantized={weights})(Batch((x,)))
    assert decibels(predicted_noise(graph, [Batch((x,))])[weights]) == pytest.approx(sqnr(model(x), alone), abs=3)


@pytest.mark.parametrize("options", [{"effort": "fast"}, {"scheme": "w4a8"}])
@pytest.mark.sampled(2)
def test_a_larger_size_buys_accuracy_and_the_file_keeps_to_it(options, path):
    model, [unseen, *seen], found = mlp(64, 256, 256, 256, 256, 64), noise(32, 64, count=9), []
    for megabytes in (0.2, 0.25, 0.6):
        quantized = fxq.quantize(model, seen, max_size=megabytes, **options)
        quantized.export(path, check=False)
        assert 0.6 * megabytes < path.stat().st_size / 1e6 <= megabytes
        found.append(sqnr(model(unseen), quantized(unseen)))
    assert found == sorted(found) and found[2] > found[0] + 6


def test_a_size_that_nothing_fits_is_refused_with_the_least():
    with pytest.raises(fxq.FxqError, match=r"at least 0\.\d+ MB"):
        fxq.quantize(mlp(64, 256, 256, 64), noise(8, 64), max_size=0.01)


def test_layers_that_read_one_input_take_one_width():
    layers = {name: nn.Linear(64, 64) for name in ("first", "query", "key", "value", "other", "last")}

    def forward(net, x):
        x = net.first(x)
        return net.last(net.other(0.1 * net.query(x) + 0.1 * net.key(x) + 10 * net.value(x)))

    model, batches = Lambda(forward, **layers).eval(), noise(32, 64)
    for db in (22, 26, 34):
        widths = bits(fxq.quantize(model, batches, scheme="w4", effort="fast", min_sqnr=db), "weight")
        assert widths["query"] == widths["key"] == widths["value"]
    assert widths["value"] == 8


def test_the_report_draws_the_curve_from_the_models_own_point(tmp_path):
    model, batches = mlp(64, 256, 256, 256, 64), noise(32, 64)
    quantized = fxq.quantize(model, batches, scheme="w4", effort="fast")
    report = fxq.analyze(quantized, batches, samples=32)
    report.save(tmp_path / "report.html")
    first, _, both_raised = report.curve[:3]
    assert (
        first.sqnr == pytest.approx(quantized.sqnr, abs=1.5) and "this model" in (tmp_path / "report.html").read_text()
    )
    wide = fxq.quantize(model, batches, scheme="w8", effort="fast")
    wide.export(tmp_path / "wide.onnx")
    assert both_raised.sqnr == pytest.approx(wide.sqnr, abs=5)
    assert both_raised.megabytes == pytest.approx((tmp_path / "wide.onnx").stat().st_size / 1e6, rel=0.1)
