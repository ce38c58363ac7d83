import pytest
import torch
from torch import nn

import fxq
from fxq._support import products
from fxq.execution import executor
from fxq.execution.batches import Batch
from fxq.execution.frontier import Frontier
from tests.support import Lambda, SmallResNet, images, noise, sqnr


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(512, 130), (2, 512, 70), (2, 5, 512, 13)])
def test_large_linear_layers_run_true_in_float_and_quantized(shape, bias, monkeypatch):
    monkeypatch.setattr(products, "_PREFERS_ONEDNN", True)
    model = Lambda(lambda self, x: self.linear(x.mT), linear=nn.Linear(512, 520, bias=bias))
    batches = noise(*shape, count=2)
    quantized, batch = fxq.quantize(model, batches, effort="fast"), Batch((batches[0],), None)
    assert sqnr(model(batches[0]), executor.Executor(quantized.graph)(batch)) > 100
    assert torch.equal(quantized(batches[0]), executor.Executor(quantized.graph, quantized=True)(batch)[0])


@pytest.mark.parametrize("quantized", [False, True])
def test_working_in_place_spoils_no_input_and_no_value_that_is_read_or_observed(quantized):
    def forward(net, pair):
        x, y = pair
        first = net.first(x.relu() + x)
        # Its first term broadcasts, if only at other sizes than the example's.
        return net.last((net.second(y) + first).relu() + first), first

    model = Lambda(forward, **{name: nn.Linear(8, 8) for name in ("first", "second", "last")})
    [x, y], seen = noise(4, 8, count=2), []
    graph = fxq.quantize(model, [{"x": (x, y)}], effort="fast").graph
    run, observed = executor.Executor(graph, quantized=quantized), graph.operations["second_linear"].output
    for inputs in ((x, y), (x, y[:1])):
        batch = Batch(tuple(tensor.clone() for tensor in inputs))
        wanted = run.advance(run.start(batch), batch, run.steps, gradients=True)  # which overwrites nothing
        for observers in ({}, {observed: lambda values, _: seen.append((values, values.clone()))}):
            assert all(map(torch.equal, run(batch, observers), map(wanted.get, graph.outputs.values())))
        assert all(map(torch.equal, batch.inputs, inputs)) and torch.equal(*seen[-1])
    lent = torch.ones(4, 8)
    executor.Executor(graph, quantized=quantized, stand_ins={observed.producer: lambda *_: lent})(Batch((x, y)))
    assert lent.eq(1).all()


def test_a_callers_autocast_changes_nothing():
    model, batches = SmallResNet(), images()
    with torch.autocast("cpu"):
        inside = (quantized := fxq.quantize(model, batches))(batches[0])
    assert inside.equal(quantized(batches[0])) and inside.equal(fxq.quantize(model, batches)(batches[0]))


def test_a_stretch_at_a_time_gives_the_same_and_holds_only_what_is_still_read():
    graph, batches = fxq.quantize(SmallResNet(), images()).graph, images(2)
    frontier = Frontier(graph, [Batch((x,)) for x in batches], quantized=True)
    frontier.run_through(graph.operations["block_3_conv2d"])
    assert len(frontier.values[0]) == 2, "the branch and its skip"
    assert all(own[0].equal(graph(x)) for own, x in zip(frontier.finish(), batches, strict=True))


def test_the_simulation_switches_lowered_precision_off_and_restores_it(request):
    graph, seen = fxq.quantize(SmallResNet(), batches := images()).graph, []
    request.addfinalizer(lambda: setattr(torch.backends.mkldnn.rnn, "fp32_precision", "none"))
    torch.backends.mkldnn.rnn.fp32_precision = "bf16"
    quantizer = graph.operations["head_linear"]["input"].quantizer
    quantizer.register_forward_hook(lambda *_: seen.append(torch.backends.mkldnn.rnn.fp32_precision))
    graph(batches[0])
    assert seen == ["ieee"] and torch.backends.mkldnn.rnn.fp32_precision == "bf16"
