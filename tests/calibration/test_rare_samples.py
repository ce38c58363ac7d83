"""Every sample that calibration saw is served, and the figures hold for all of them and for fresh ones."""

import pytest
import torch
from torch import nn

import fxq
from fxq.calibration.calibrator import Calibrator, activation_quantizer_nodes
from fxq.calibration.reservoir import Reservoir
from fxq.calibration.tail_fit import TailFit
from fxq.execution.batches import Batch, samples_in
from fxq.execution.executor import Executor
from fxq.execution.sample import batches_from
from tests.support import UNREFINED, mlp, noise, sqnr

pytestmark = pytest.mark.filterwarnings("ignore::fxq.AccuracyWarning")


def network(bias=True):
    """With uneven channels, for the passes to work on."""
    model = nn.Sequential(nn.Linear(32, 64, bias), nn.ReLU(), nn.Linear(64, 32, bias))
    gains = torch.logspace(-1, 1, 64)
    model[0].weight.data *= gains[:, None]
    model[2].weight.data /= gains
    if bias:
        model[0].bias.data *= gains
    return model.eval()


def with_a_loud_sample(count):
    batches = noise(8, 32, count=count)
    batches[count * 2 // 3][3] *= 10
    return batches, batches[count * 2 // 3][3:4]


def test_the_sample_is_bounded_keeps_the_extremes_apart_and_stands_for_all():
    batches, loud = with_a_loud_sample(1200)
    batches[5][1] /= 100
    graph = fxq.quantize(nn.Linear(32, 4), batches[1:3], effort="fast").graph
    calibrator, reservoir = Calibrator(graph, "minmax"), Reservoir()
    for batch in batches_from(graph, batches):
        reservoir.add(graph, batch, calibrator.observe(batch))

    sample = reservoir.sample(graph)

    typical, extremes = (torch.cat([batch.inputs[0] for batch in part]) for part in (sample.typical, sample.extremes))
    assert 500 < len(typical) <= 512 and torch.cdist(typical, extremes).amin() > 0.1
    assert extremes[:2].equal(torch.cat([loud, batches[5][1:2]]))
    assert sum(batch.weight * samples_in(batch) for batch in sample.survey(16)) == pytest.approx(9600)


@pytest.mark.parametrize("options", [{}, {"ranges": "minmax"}, {"ranges": "mse"}, {"effort": "fast"}], ids=str)
def test_a_rare_loud_sample_is_served_and_counted(options):
    model, (batches, loud) = network(), with_a_loud_sample(128)
    quantized, everything = fxq.quantize(model, iter(batches), **options), torch.cat(batches)
    assert sqnr(model(loud), quantized(loud)) > (12 if options.get("effort") else 20)  # "fast" does not balance
    # It may be lower, as the next loud sample may be louder.
    assert -3 < quantized.sqnr - sqnr(model(everything), quantized(everything)) < 2


def test_minmax_covers_every_batch_after_balancing():
    graph = fxq.quantize(network(), batches := with_a_loud_sample(128)[0], ranges="minmax").graph
    seen = {}
    observers = {
        node.output: lambda x, _, node=node: seen.update({node: x}) for node in activation_quantizer_nodes(graph)
    }
    Executor(graph)(Batch((torch.cat(batches),)), observers)
    assert "equalization" in " ".join(graph._notes) and len(seen) == 2
    for node, values in seen.items():
        assert (node.quantizer(values) - values).abs().amax() <= node.quantizer.scale


def test_analyze_finds_the_rare_sample_that_is_clipped():
    model, (batches, _) = network(), with_a_loud_sample(32)
    quantized, everything = fxq.quantize(model, noise(8, 32, count=8)), torch.cat(batches)
    true = sqnr(model(everything), quantized(everything))
    assert true < quantized.sqnr - 10 and fxq.analyze(quantized, batches).error.sqnr == pytest.approx(true, abs=2)


def test_quiet_samples_that_fail_have_a_figure_of_their_own():
    model, batches = network(bias=False), noise(8, 32, count=16)
    for batch in batches:
        batch[5] /= 100
    with pytest.warns(fxq.AccuracyWarning, match="quiet samples"):
        quantized = fxq.quantize(model, batches, **UNREFINED)
    quiet = torch.stack([batch[5] for batch in batches])
    assert quantized.sqnr == pytest.approx(sqnr(model(quiet), quantized(quiet)), abs=3)
    assert sqnr(model(quiet), fxq.quantize(model, batches)(quiet)) > 20


@pytest.mark.parametrize(("shape", "least", "tolerance"), [(torch.clone, 35, 2), (torch.exp, 23, 5)])
def test_the_figure_holds_on_fresh_data(shape, least, tolerance):
    """With heavy tails a single draw is luck, so the median of a few counts."""
    found = []
    for _ in range(5):
        model, fresh = mlp(8, 32, 32), shape(torch.randn(4000, 8))
        quantized, wanted = fxq.quantize(model, map(shape, noise(8, 8, count=13))), model(fresh)
        found.append((quantized.sqnr, sqnr(wanted - wanted.mean(), quantized(fresh) - wanted.mean())))
    reported, true = torch.tensor(found).T
    assert true.median() > least and (reported - true).median().abs() < tolerance


def test_there_is_no_headroom_for_values_that_make_no_difference():
    """The loud column's tail is long, but tanh is flat out there."""
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    *batches, fresh = (batch * torch.tensor([40.0] + [1] * 7) for batch in [*noise(16, 8), torch.randn(2000, 8)])
    plain, roomy = (fxq.quantize(model, batches, effort="fast", **budget) for budget in ({}, {"min_sqnr": 0}))
    assert sqnr(model(fresh), roomy(fresh)) > sqnr(model(fresh), plain(fresh)) - 0.5


@pytest.mark.parametrize("end", [0.17, 0.4, 0.7, 1.3])
def test_values_that_pile_up_at_one_end_lose_nothing_beyond_it(end):
    values = torch.rand(64, 256) * end / 2  # as a GELU's do below zero, where they differ in their last bit
    values[:, :16], values[0, 0] = end, torch.tensor(end).nextafter(torch.tensor(2.0))
    (fit := TailFit(256, -1, values.numel(), values.numel()))(values, Batch((values,)))
    assert fit.tails(-torch.inf, torch.inf)[1].lost(torch.tensor(1.01 * end)) == 0
