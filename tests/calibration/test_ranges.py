import math

import pytest
import torch
from torch import nn

import fxq
from fxq.calibration.calibrator import activation_quantizer_nodes, recalibrate
from fxq.calibration.ranges import METHODS
from fxq.calibration.statistics import Recorder
from fxq.execution.sample import batches_from
from fxq.numerics.formats import fake_quantize, scale_and_zero_point
from tests.support import SmallResNet, images, mlp, noise, sqnr


def chosen(method, values, format):
    recorder = Recorder(torch.device("cpu"), histogram=True)
    for part in values.chunk(5):
        recorder.update(part[None])
    return METHODS[method](recorder.statistics(), format)


def test_percentile_is_the_quantile_of_the_data():
    values = torch.randn(1_000_000)
    expected = values.quantile(torch.tensor([1e-5, 1 - 1e-5])).tolist()
    assert list(map(float, chosen("percentile", values, fxq.Format()))) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_mse_is_as_good_as_a_search_on_the_data_itself(bits):
    values, format = torch.distributions.Laplace(0, 1).sample((100_000,)), fxq.Format(bits)

    def quality(low, high):
        return sqnr(values, fake_quantize(values, *scale_and_zero_point(format, low, high), format))

    searched = max(quality(-end, end) for end in torch.linspace(1, 14, 60))
    assert quality(*chosen("mse", values, format)) > searched - 0.2


def test_kl_ignores_a_far_outlier():
    low, high = chosen("kl", torch.cat([torch.randn(200_000), torch.tensor([500.0])]), fxq.Format())
    assert low < -2.5 and 2.5 < high < 50


@pytest.mark.parametrize("ranges", METHODS)
def test_every_method_quantizes_a_network(ranges):
    model, batches = SmallResNet(), images()
    assert sqnr(model(batches[0]), fxq.quantize(model, batches, ranges=ranges)(batches[0])) > 30


def test_ranges_see_every_batch():
    batches = [torch.full((8, 2), 255.0 if index == 700 else 1.0) for index in range(1000)]
    graph = fxq.quantize(nn.Linear(2, 2), iter(batches), effort="fast", ranges="minmax").graph

    assert graph.operations["linear"]["input"].quantizer.scale == 1


def test_a_fault_is_traced_to_its_batch_among_many_of_uneven_size():
    batches = [torch.randn(2 + index % 3, 6) for index in range(70)]
    batches[33][0, 1] = batches[66][1, 1] = torch.nan
    with pytest.raises(fxq.FxqError, match="first in batch 33 "):
        fxq.quantize(nn.Linear(6, 4), batches, effort="fast")


def test_settled_quantizers_keep_their_scales_and_the_others_get_those_of_a_whole_run():
    graph = fxq.quantize(mlp(8, 8, 8, 8), batches := noise(4, 8), effort="fast", ranges="minmax").graph
    first, *others = (node.quantizer for node in activation_quantizer_nodes(graph))
    wanted, first.scale = first.scale, torch.tensor(math.nan)
    for quantizer in others:
        quantizer.scale = torch.tensor(7.0)
    recalibrate(graph, batches_from(graph, batches), settled=set(others))
    assert first.scale == wanted and others and all(quantizer.scale == 7 for quantizer in others)
