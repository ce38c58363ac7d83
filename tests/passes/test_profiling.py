import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fxq
from fxq.calibration.calibrator import activation_quantizer_nodes
from fxq.calibration.statistics import Reduction
from fxq.execution.batches import Batch
from fxq.execution.executor import Executor
from fxq.ir.layers import all_layers
from fxq.passes.profiling import ChannelRecorder
from tests.support import Lambda, noise, small_bert, sqnr, tokens

LAYOUTS = {
    "batch first": lambda x: x,
    "sequence first": lambda x: x.transpose(0, 1),
    "flattened": lambda x: x.flatten(0, 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_profile_holds_every_batch_of_the_run_that_it_observed(layout):
    batches = noise(20, 5, 6, count=80)
    graph = fxq.trace(Lambda(lambda m, x: m.fc(LAYOUTS[layout](x.relu())), fc=nn.Linear(6, 4)), batches[0])
    recorder = ChannelRecorder()
    observers = {all_layers(graph)[0].input: functools.partial(recorder.add, -1)}
    Executor(graph).observe((Batch.of(graph, [batch]) for batch in batches), observers)

    channels = recorder.channels(6, graph.device)

    values = torch.cat(batches).relu()
    torch.testing.assert_close(channels.highs, values.view(-1, len(channels.highs), 5, 6).amax((0, 2)))
    expected = values.mean((0, 1)), values.var((0, 1), correction=0), (values > 0).float().mean((0, 1))
    torch.testing.assert_close((channels.mean, channels.variance, channels.activity), expected)
    assert channels.rows * len(channels.highs) == 8000


@given(st.lists(st.integers(1, 40), min_size=1, max_size=200), st.integers(1, 9))
def test_a_reduction_deals_the_rows_out_in_turn(sizes, group_size):
    rows, reduction = torch.arange(sum(sizes)).square(), Reduction(torch.sum)
    for part in rows.split(sizes):
        reduction.add(part)
    groups = reduction.most_groups(group_size)
    assert reduction.result(groups).tolist() == [rows[group::groups].sum() for group in range(groups)]


@given(st.lists(st.lists(st.booleans(), min_size=5, max_size=5), min_size=1, max_size=4).filter(lambda m: any(m[0])))
def test_refilling_repeats_real_positions_and_loses_none(mask):
    real = torch.tensor(mask)
    values = torch.arange(real.numel()).view(*real.shape, 1)
    refilled = Batch((real,), real).refilled(values)
    assert refilled.unique().tolist() == values[real].flatten().tolist()
    assert refilled[0].unique().tolist() == values[0, real[0]].flatten().tolist()


def test_samples_that_are_all_padding_change_no_range():
    model, batches = small_bert(), [tokens(9, size=16) for _ in range(4)]
    for batch in batches:
        batch["attention_mask"][8:] = 0
    halves = [{name: tensor[:8] for name, tensor in batch.items()} for batch in batches]
    unseen = {**tokens(9), "attention_mask": torch.ones(4, 9, dtype=torch.long)}
    padded, plain = (fxq.quantize(model, own, effort="fast") for own in (batches, halves))
    for one, other in zip(*(activation_quantizer_nodes(own.graph) for own in (padded, plain)), strict=True):
        if len(one.output.shape) == 3:  # the pooler reads one position of each sample, padded or not
            torch.testing.assert_close(one.quantizer.scale, other.quantizer.scale)
    assert sqnr(model(**unseen), fxq.quantize(model, batches)(**unseen)) > sqnr(model(**unseen), plain(**unseen)) - 1
