import weakref

import pytest
import torch
from torch import nn

import fxq
from fxq.calibration.calibrator import activation_quantizer_nodes
from fxq.execution.sample import batches_from
from fxq.ir.layers import all_layers
from fxq.passes.covariance import Covariance
from fxq.passes.gptq import Gptq
from fxq.passes.mse import Mse
from fxq.passes.protocol import Samples, run_pass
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
    [captured], [batch] = all_layers(graph), list(batches_from(graph, [values]))
    covariance = Covariance(captured, widest=200, rows_per_batch=1000)
    covariance.update(captured, values, batch)
    covariance.finish()

    filters = conv.weight.view(conv.groups, -1, covariance.inputs)
    outputs = conv(values).movedim(1 - conv.weight.dim(), 0).flatten(1)
    assert covariance.rows == outputs.shape[1]
    torch.testing.assert_close((filters @ covariance.moments * filters).sum(2).flatten(), outputs.square().sum(1))


def test_ranges_from_the_pass_for_covariances_are_those_of_a_pass_of_their_own():
    batches = images(8)
    minmax = fxq.quantize(SmallResNet(), batches, scheme="w8a4", effort="fast").graph
    alone, shared, bound_batches = minmax.copy(), minmax.copy(), list(batches_from(minmax, batches))
    run_pass(Mse(), alone, Samples(bound_batches))
    clipping, rounded = Mse(), minmax.copy()
    run_pass(Gptq(), rounded, Samples(bound_batches, observers=clipping.observers(rounded)))
    run_pass(clipping, shared, Samples([]))

    def scales(graph):
        return [node.quantizer.scale.item() for node in activation_quantizer_nodes(graph)]

    assert scales(shared) == scales(alone) != scales(minmax)


def test_block_by_block_gives_the_codes_of_one_run_and_holds_less(monkeypatch):
    batches, held, finish = images(8), weakref.WeakSet(), Covariance.finish
    start, counts = fxq.quantize(SmallResNet(), batches, scheme="w4a8", effort="fast").graph, []

    def counted(covariance):
        held.add(covariance)
        counts[-1] = max(counts[-1], len(held))
        finish(covariance)

    def rounded(budget):
        monkeypatch.setattr("fxq.passes.gptq._BYTES_MEASURED_TOGETHER", budget)
        counts.append(0)
        fxq.stages.round_with_feedback(graph := start.copy(), batches)
        return graph(batches[0])

    monkeypatch.setattr(Covariance, "finish", counted)
    assert rounded(1).equal(rounded(1 << 40)) and counts[0] < counts[1]
