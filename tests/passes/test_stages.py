import onnx
import pytest
import torch
from torch import nn

import fxq
from fxq import stages
from tests.support import Lambda, SmallResNet, check_export, images, kernels, mlp, noise, sqnr, types_of


def calibrated(model, batches, scheme="w8a8"):
    graph = fxq.trace(model, batches[0])
    fxq.normalize(graph)
    stages.place(graph, scheme=scheme)
    stages.calibrate(graph, batches)
    return graph


def gain(stage, model, batches, scheme="w8a8", **options):
    """In dB, on a batch that the stage did not see. The float reference must survive it."""
    unseen, *seen = batches
    graph = calibrated(model, seen, scheme)
    before = sqnr(model(unseen), graph(unseen))
    assert stage(graph, seen, **options)
    after = sqnr(model(unseen), graph(unseen))
    for op in list(graph.operations.values()):
        if op.quantizer:
            graph.remove(op)
    assert sqnr(model(unseen), graph(unseen)) > 80
    return after - before


def narrow(bits, input_bits=8):
    return fxq.Scheme(fxq.Format(bits, symmetric=True, granularity="channel"), fxq.Format(input_bits), edge_bits=2)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6])
def test_equalization_rescues_quiet_channels(activation):
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), activation(), nn.Conv2d(16, 16, 3, groups=16), nn.ReLU(), nn.Conv2d(16, 8, 1)
    )
    for tensor, factor in ((model[0].weight, 0.02), (model[0].bias, 0.02), (model[2].weight, 50)):
        tensor.data[::2] *= factor
    assert gain(stages.equalize, model, images(16)) > 6


def test_smoothing_folds_into_the_norm_and_tames_its_outliers():
    model, batches = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32)), noise(8, 5, 32, count=12)
    model[0].weight.data[3], model[0].bias.data[7] = 40, 60
    model[1].weight.data[:, [3, 7]] /= 40
    assert gain(stages.smooth, model, batches) > 10
    stages.smooth(graph := calibrated(model, batches), batches)
    assert set(types_of(graph)) == {"layer_norm", "quantize", "linear"}


def test_smoothing_passes_through_attention_into_the_values():
    def attend(m, x):
        heads = [layer(x).view(x.shape[0], 5, 2, 16).transpose(1, 2) for layer in (m.q, m.k, m.v)]
        return m.out(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).reshape(x.shape))

    model, batches = (
        Lambda(attend, **{name: nn.Linear(32, 32) for name in ("q", "k", "v", "out")}),
        noise(8, 5, 32, count=12),
    )
    model.v.weight.data[3] *= 50
    model.out.weight.data[:, 3] /= 50
    assert gain(stages.smooth, model, batches) > 6
    stages.smooth(graph := calibrated(model, batches), batches, centre=False)
    assert "mul" not in types_of(graph)


@pytest.mark.parametrize(
    "hidden",
    [
        lambda m, x: nn.functional.gelu(m.up(x)),
        lambda m, x: m.up(x).relu(),
        lambda m, x: (y := m.up(x.view(-1, 16)).view(x.shape[0], 20, 768)) * (1.702 * y).sigmoid(),
        lambda m, x: nn.functional.silu(m.gate(x)) * m.up(x),
    ],
)
@pytest.mark.sampled(4)
def test_a_loud_hidden_unit_is_split_into_copies(hidden, path):
    layers = {"up": nn.Linear(16, 768), "gate": nn.Linear(16, 768), "down": nn.Linear(768, 16)}
    model, batches = Lambda(lambda m, x: m.down(hidden(m, x)), **layers), noise(8, 20, 16, count=12)
    model.up.weight.data[5] *= 20
    assert gain(stages.smooth, model, batches) > 3
    stages.smooth(graph := calibrated(model, batches), batches)
    assert (16, 784) in [parameter.shape for parameter in graph.parameters()]
    quantized = fxq.quantize(model, batches)
    check_export(model, quantized, path, batches[0], least_db=25)
    quantized.save(path)
    assert fxq.load(path)(batches[0]).equal(quantized(batches[0]))


def test_hidden_units_that_something_else_reads_are_not_split():
    layers = {"up": nn.Linear(16, 768), "down": nn.Linear(768, 16)}
    model = Lambda(lambda m, x: m.down((y := m.up(x)).relu()) + y.mean(-1, keepdim=True), **layers)
    model.up.weight.data[5] *= 20
    stages.smooth(graph := calibrated(model, batches := noise(8, 20, 16, count=12)), batches)
    assert max(max(parameter.shape) for parameter in graph.parameters()) == 768


def test_hidden_units_that_are_alike_are_not_split():
    model, batches = nn.Sequential(nn.Linear(64, 768), nn.GELU(), nn.Linear(768, 16)), noise(8, 20, 64, count=12)
    stages.smooth(graph := calibrated(model, batches), batches)
    assert max(max(parameter.shape) for parameter in graph.parameters()) == 768


@pytest.mark.parametrize(
    ("between", "stage"),
    [
        (lambda: nn.GroupNorm(16, 16, eps=1e-9), stages.smooth),
        (nn.GELU, stages.smooth),
        (nn.Hardswish, stages.equalize),
    ],
)
@pytest.mark.sampled(2)
def test_small_channels_are_scaled_up_before_a_norm_or_a_curved_activation(between, stage, path):
    model, batches = nn.Sequential(nn.Conv2d(3, 16, 3), between(), nn.Conv2d(16, 8, 1)).eval(), images(16)
    for tensor in model[0].parameters():
        tensor.data[2:] *= 0.02
    if not isinstance(model[1], nn.GroupNorm):
        model[2].weight.data[:, 2:] *= 50
    assert gain(stage, model, batches) > 6
    check_export(model, fxq.quantize(model, batches), path, batches[0], least_db=30)
    assert "Conv" not in kernels(path)


def test_a_wide_first_filter_is_refined_for_the_faster_kernel_and_cannot_saturate(path):
    model = nn.Conv2d(3, 8, 6)
    model.weight.data += 1
    check_export(model, fxq.quantize(model, batches := images(16)), path, batches[0], least_db=35)
    [codes] = (onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer if len(t.dims) == 4)
    assert codes.dtype == "int8" and abs(codes.transpose(0, 2, 3, 1).reshape(-1, 2).sum(1)).max() <= 128


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv2d(3, 12, 3, padding=1),
        lambda: nn.Conv2d(3, 12, 3, stride=2, dilation=2, groups=3),
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(768, 12)),
    ],
)
def test_error_feedback_beats_rounding_to_nearest(layer):
    assert gain(stages.round_with_feedback, layer(), images(24, size=16), narrow(4)) > 4


def test_in_sequence_a_layer_makes_up_for_those_before_it():
    model, batches = mlp(8, 64, 64, 64, 8), noise(64, 8, count=9)
    alone, in_sequence = (
        gain(stages.round_with_feedback, model, batches, narrow(3), sequential=s) for s in (False, True)
    )
    assert in_sequence > alone + 1


def test_bias_correction_removes_the_error_of_the_mean():
    assert gain(stages.correct_biases, mlp(32, 32, 8), [x + 3 for x in noise(16, 32, count=8)], narrow(4)) > 4


def test_learned_rounding_helps_at_four_bits():
    # One model's ten pooled outputs are too few to tell: its gain ranges from 0.5 to 7 dB with the seed.
    gains = [gain(stages.learn_rounding, SmallResNet(), images(16), narrow(4, 4), steps=100) for _ in range(3)]
    assert min(gains) > 0 and sum(gains) / 3 > 2


def test_more_effort_is_more_accurate():
    model, batches = mlp(8, 32, 32, 256), noise(8, 16, 8, count=24)
    seen, unseen = batches[:16], torch.cat(batches[16:])
    options = [{"effort": "fast"}, {"effort": "fast", "passes": ["adaround"]}, {}, {"effort": "best", "steps": 60}]
    quantized = (fxq.quantize(model, seen, scheme=narrow(3, 4), **own) for own in options)
    fast, learned, balanced, best = (sqnr(model(unseen), own(unseen)) for own in quantized)
    assert fast + 2 < min(learned, balanced) and balanced <= best
