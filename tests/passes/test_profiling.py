import pytest
import torch
from torch import nn

import fxq
from fxq.calibration.calibrator import activation_sites
from fxq.execution.executor import Executor
from fxq.execution.feeds import Feed
from fxq.execution.sample import Reservoir
from fxq.ir.layers import all_layers
from fxq.passes.profiling import Profiler
from tests.support import Lambda, noise, small_bert, sqnr, tokens

LAYOUTS = {
    "batch first": (lambda x: x, 5, False),
    "as long as the batch": (lambda x: x, 20, True),
    "sequence first": (lambda x: x.transpose(0, 1), 5, True),
    "sequence first, as long as the batch": (lambda x: x.transpose(0, 1), 20, True),
    "flattened": (lambda x: x.flatten(0, 1), 5, True),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_piece_gets_its_own_extremes_and_runs_again_only_if_it_must(layout, monkeypatch):
    arrange, length, runs_again = LAYOUTS[layout]
    batches = noise(20, length, 20)
    graph = fxq.trace(Lambda(lambda m, x: m.fc(arrange(x.exp())), fc=nn.Linear(20, 4)), batches[0])
    profiler, reservoir = Profiler(lambda graph: {all_layers(graph)[0].input: -1}), Reservoir()
    observers = profiler.observers(graph)
    for feed in (Feed.of(graph, [batch]) for batch in batches):
        Executor(graph)(Feed(feed.inputs, kept=reservoir.add(graph, feed)), observers)
    runs, run = [], Executor.__call__
    monkeypatch.setattr(Executor, "__call__", lambda *arguments: runs.append(run(*arguments)))

    [channels] = profiler.profile(graph, pieces := reservoir.feeds()).values()

    torch.testing.assert_close(channels.lows, torch.stack([piece.inputs[0].exp().amin((0, 1)) for piece in pieces]))
    torch.testing.assert_close(channels.highs, torch.stack([piece.inputs[0].exp().amax((0, 1)) for piece in pieces]))
    assert len(pieces) == 12 and len(runs) == 12 * runs_again


def test_samples_that_are_all_padding_change_no_range():
    model, batches = small_bert(), [tokens(9, size=16) for _ in range(4)]
    for batch in batches:
        batch["attention_mask"][8:] = 0
    halves = [{name: tensor[:8] for name, tensor in batch.items()} for batch in batches]
    unseen = {**tokens(9), "attention_mask": torch.ones(4, 9, dtype=torch.long)}
    padded, plain = (fxq.quantize(model, own, effort="fast") for own in (batches, halves))
    for one, other in zip(*(activation_sites(own.graph) for own in (padded, plain)), strict=True):
        if len(one.output.shape) == 3:  # the pooler reads one position of each sample, padded or not
            torch.testing.assert_close(one.quantizer.scale, other.quantizer.scale)
    assert sqnr(model(**unseen), fxq.quantize(model, batches)(**unseen)) > sqnr(model(**unseen), plain(**unseen)) - 1
