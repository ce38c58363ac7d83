"""What lies between convolutions stays on integers in ONNX Runtime, and the float model stays what it was."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxq
from fxq.planning.insertion import without_quantizers
from tests.support import UNREFINED, Lambda, check_export, images, kernels, node_types, sqnr, uneven


def excited(gate):
    def function(m, x):
        return x * gate(m.expand(m.reduce(x.mean([2, 3], keepdim=True)).relu()))

    return Lambda(function, reduce=nn.Conv2d(16, 8, 1), expand=nn.Conv2d(8, 16, 1))


def sloped():
    prelu = nn.PReLU(16)
    prelu.weight.data.uniform_(-0.5, 0.9)
    return prelu


def dense():
    def function(m, x):
        return m.norm(torch.cat([x[:, :8], m.grow(x)], 1)).relu()

    return Lambda(function, grow=nn.Conv2d(16, 8, 3, padding=1), norm=uneven(nn.BatchNorm2d(16)))


BETWEEN = {
    "silu": nn.SiLU,
    "silu by hand": lambda: Lambda(lambda m, x: x.sigmoid() * x),
    "hardswish": nn.Hardswish,
    "hardsigmoid": nn.Hardsigmoid,
    "prelu": sloped,
    "one slope": nn.PReLU,
    "norm after cat": dense,
    "transposed": lambda: nn.Sequential(nn.ConvTranspose2d(16, 16, 2, 2), nn.ReLU()),
    "sigmoid excitation": lambda: excited(torch.sigmoid),
    "hard excitation": lambda: excited(F.hardsigmoid),
}


def network(between):
    return nn.Sequential(nn.Conv2d(3, 16, 3), between, nn.Conv2d(16, 8, 1)).eval()


@pytest.mark.parametrize("name", BETWEEN)
@pytest.mark.sampled(2)
def test_no_large_tensor_leaves_the_integers(name, path):
    model, [unseen, *seen] = network(BETWEEN[name]()), images(9)
    quantized = fxq.quantize(model, seen)
    check_export(model, quantized, path, unseen, least_db=28)
    assert sqnr(model(unseen), without_quantizers(quantized.graph)(unseen)) > 90
    ran, trips = kernels(path), 1 + ("excitation" in name)  # a gate of one pixel is computed in float
    assert ran["QuantizeLinear"] == ran["DequantizeLinear"] == trips and not {"Conv", "ConvTranspose"} & ran.keys()
    assert ("Round trip" in quantized.summary()) == (trips > 1)


@pytest.mark.parametrize("name", ["silu", "hardswish", "norm after cat", "sigmoid excitation"])
def test_equalization_reaches_quiet_channels_through_it(name):
    model, [unseen, *seen] = network(BETWEEN[name]()), images(17)
    for tensor in model[0].parameters():
        tensor.data[4:8] *= 0.02
    model[2].weight.data[:, 4:8] *= 50
    if name == "norm after cat":
        model[1].norm.bias.data[4:8] = model[1].norm.running_mean[4:8] = 0
    plain, balanced = (
        fxq.quantize(model, seen, **UNREFINED),
        fxq.quantize(model, seen, effort="fast", passes=["equalization"]),
    )
    assert sqnr(model(unseen), balanced(unseen)) > sqnr(model(unseen), plain(unseen)) + 4
    assert sqnr(model(unseen), without_quantizers(balanced.graph)(unseen)) > 90


@pytest.mark.parametrize("target", ["onnxruntime", "pytorch"])
def test_a_float_norm_beside_a_layer_does_not_stop_equalization(target):
    def forward(net, x):
        x = net.stem(x).relu()
        return net.layer(x), net.spared(net.norm(x).relu())

    layers = {"stem": nn.Conv2d(3, 16, 3), "layer": nn.Conv2d(16, 8, 1), "spared": nn.Conv2d(16, 8, 1)}
    model, [unseen, *seen] = Lambda(forward, norm=uneven(nn.BatchNorm2d(16)), **layers).eval(), images(17)
    for tensor in model.stem.parameters():
        tensor.data[4:8] *= 0.02
    model.layer.weight.data[:, 4:8] *= 50
    options = {"target": target, "overrides": {"spared": "float"}}
    plain = fxq.quantize(model, seen, **options, **UNREFINED)
    balanced = fxq.quantize(model, seen, **options, effort="fast", passes=["equalization"])
    wanted, deployed = model(unseen), balanced.convert() if target == "pytorch" else balanced
    assert sqnr(wanted[0], deployed(unseen)[0]) > sqnr(wanted[0], plain(unseen)[0]) + 4
    assert sqnr(wanted[1], deployed(unseen)[1]) > 35
    assert sqnr(wanted[1], without_quantizers(balanced.graph)(unseen)[1]) > 90


def test_a_range_ignores_what_the_activation_discards():
    model = network(nn.Hardswish())
    model[0].bias.data[:4] = -100
    node = fxq.quantize(model, images(), effort="fast").graph.operations["_0_conv2d"].output.sole_consumer
    assert float(node.quantizer.scale * node.quantizer.zero_point) == pytest.approx(3, abs=0.05)


@pytest.mark.parametrize("options", [{"overrides": {"0": "float"}}, {"overrides": {"1": "float"}}, {"scheme": "w8"}])
def test_outside_the_integers_an_activation_stays_as_it_is(options):
    graph = fxq.quantize(network(nn.SiLU()), images(), effort="fast", **options).graph
    assert "silu" in {op.type for op in graph.operations.values()}


def test_it_saves_and_is_placed_again_for_a_budget(path):
    model, batches = nn.Sequential(*network(nn.SiLU()), nn.Hardswish(), nn.Conv2d(8, 8, 1)), images(8)
    quantized = fxq.quantize(model, batches, min_sqnr=fxq.quantize(model, batches).sqnr + 3)
    check_export(model, quantized, path, batches[0], least_db=30)
    quantized.save(path)
    assert fxq.load(path)(batches[0]).equal(quantized(batches[0])) and fxq.load(path).summary() == quantized.summary()


class Detector(nn.Module):
    """In the manner of YOLO: split blocks, a pyramid of pools, a top-down path, and boxes beside scores."""

    def __init__(self):
        super().__init__()

        def unit(inputs, outputs, size=1, stride=1):
            conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
            return nn.Sequential(conv, uneven(nn.BatchNorm2d(outputs)), nn.SiLU())

        self.stem, self.split, self.inner, self.join = unit(3, 16, 3, 2), unit(16, 16), unit(8, 8, 3), unit(24, 16)
        self.down, self.pyramid, self.top_down = unit(16, 16, 3, 2), unit(48, 16), unit(32, 16)
        self.boxes, self.scores = nn.Conv2d(16, 4, 1), nn.Conv2d(16, 3, 1)

    def forward(self, image):
        kept, worked = self.split(self.stem(image)).chunk(2, 1)
        fine = self.join(torch.cat([kept, worked, worked + self.inner(worked)], 1))
        pooled = [self.down(fine)]
        for _ in range(2):
            pooled.append(F.max_pool2d(pooled[-1], 3, 1, 1))
        features = self.top_down(
            torch.cat([F.interpolate(self.pyramid(torch.cat(pooled, 1)), scale_factor=2.0), fine], 1)
        )
        return torch.cat([640 * self.boxes(features).sigmoid(), self.scores(features).sigmoid()], 1).flatten(2)


@pytest.mark.exhaustive
def test_a_detector_is_on_integers_from_its_input_to_its_heads(path):
    model, [unseen, *seen] = Detector().eval(), images(9, size=16)
    quantized = fxq.quantize(model, seen)
    check_export(model, quantized, path, unseen, least_db=35)
    assert sqnr(model(unseen)[:, 4:], quantized(unseen)[:, 4:]) > 35 and "9 of 9 layers" in quantized.summary()
    ran = kernels(path)
    assert (ran["QuantizeLinear"], ran["DequantizeLinear"]) == (1, 2) and ran["QLinearConv"] == node_types(path)["Conv"]
