import pytest
import torch
from torch import nn

import fxq
from fxq.calibration.calibrator import Clipper, activation_sites
from fxq.calibration.sample import sample_from
from fxq.ir.layers import all_layers
from fxq.refine.covariance import Covariance
from fxq.refine.error_feedback import round_while_watching
from tests.support import SmallResNet, images


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(4, 6, 5, stride=2, padding=3, bias=False), (3, 4, 11)),
        (lambda: nn.Conv2d(4, 6, (3, 2), (1, 2), (2, 0), (2, 1), groups=2, bias=False), (3, 4, 7, 9)),
        (lambda: nn.Conv2d(4, 4, 3, padding=1, groups=4, bias=False), (4, 6, 5)),
        (lambda: nn.Conv2d(20, 6, 3, bias=False), (2, 20, 4, 5)),
        (lambda: nn.Conv3d(2, 6, 3, padding=(0, 1, 2), bias=False), (2, 2, 4, 5, 3)),
    ],
)
def test_the_moments_of_all_positions_give_the_power_of_each_output(layer, shape):
    conv, values = layer(), torch.randn(shape)
    graph = fxq.trace(conv, values)
    [captured], [feed] = all_layers(graph), sample_from(graph, [values])
    covariance = Covariance(captured, widest=200, rows_per_feed=1000)
    covariance.update(captured, values, feed)
    covariance.finish()

    filters = conv.weight.view(conv.groups, -1, covariance.inputs)
    outputs = conv(values).movedim(1 - conv.weight.dim(), 0).flatten(1)
    assert covariance.rows == outputs.shape[1]
    torch.testing.assert_close((filters @ covariance.moments * filters).sum(2).flatten(), outputs.square().sum(1))


def test_ranges_from_the_pass_for_covariances_are_those_of_a_pass_of_their_own():
    batches = images(8)
    minmax = fxq.quantize(SmallResNet(), batches, scheme="w8a4", effort="fast").graph
    alone, shared, feeds = minmax.copy(), minmax.copy(), sample_from(minmax, batches)
    Clipper(feeds).clip(alone)
    clipper, rounded = Clipper(feeds), minmax.copy()
    round_while_watching(rounded, feeds, clipper.watchers(rounded))
    clipper.clip(shared)

    def scales(graph):
        return [site.quantizer.scale.item() for site in activation_sites(graph)]

    assert scales(shared) == scales(alone) != scales(minmax)
