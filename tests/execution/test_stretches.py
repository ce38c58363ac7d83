"""Working through a model a stretch at a time, and on less than the whole batch, changes no result."""

import copy

import pytest
import torch
from torch import nn

import fxq
from fxq._support import memory
from fxq.execution import executor, sample
from fxq.execution.executor import Executor
from fxq.execution.gains import predicted_noise
from fxq.execution.padding import without_idle_padding
from fxq.execution.sample import batches_from
from fxq.ir.layers import all_layers
from fxq.passes import gptq
from tests.support import Lambda, mlp, noise, sqnr, tiny_decoder


def with_skips():
    def forward(m, x):
        first = m.a(x).relu()
        return m.d(m.c(m.b(first).relu()) + first), first

    return Lambda(forward, **{name: nn.Linear(16, 16) for name in "abcd"})


def test_stretches_give_the_same_outputs_and_the_same_predicted_noise(monkeypatch):
    graph = fxq.quantize(with_skips(), data := noise(8, 16), effort="fast").graph
    batches = list(batches_from(graph, data))

    def measured():
        outputs = [tensor for result in executor.Executor(graph, quantized=True).run(batches) for tensor in result]
        return torch.cat(outputs), torch.tensor(list(predicted_noise(graph, batches).values()))

    outputs, predicted = measured()
    monkeypatch.setattr(executor, "_MOST_BYTES_IN_A_STRETCH", 1)
    assert len(executor.stretches(executor.steps_of(graph), lambda op: op.type == "linear")) == 4
    assert measured()[0].equal(outputs) and predicted.all()
    torch.testing.assert_close(measured()[1], predicted, rtol=1e-4, atol=0)


@pytest.mark.parametrize("scheme", ["w8a8", "w4a8", "w4"])
@pytest.mark.filterwarnings("ignore::fxq.AccuracyWarning")
def test_a_few_rows_at_a_time_give_the_same_codes(scheme, monkeypatch):
    model, batches = mlp(96, 80, 70, 72), noise(32, 96)

    def codes():
        layers = all_layers(fxq.quantize(model, batches, scheme=scheme, min_sqnr=0).graph)
        return torch.cat([layer.weight_quantizer.codes(layer.weight.value).flatten() for layer in layers])

    whole = codes()
    monkeypatch.setattr(memory, "_MOST_VALUES_AT_ONCE", 1000)
    monkeypatch.setattr(gptq, "_MOST_WEIGHTS_AT_ONCE", 1000)
    assert (codes() != whole).float().mean() < 0.01  # a product may sum in another order


def test_batches_with_large_outputs_run_in_pieces_and_give_the_same_ranges(monkeypatch):
    model, batches = mlp(8, 16, 64), noise(8, 8)
    whole, sizes, advance = fxq.quantize(model, batches, effort="fast"), set(), executor.Executor.advance

    def noted(self, values, batch, *others, **options):
        sizes.add(len(batch.inputs[0]))
        return advance(self, values, batch, *others, **options)

    monkeypatch.setattr(sample, "_MOST_OUTPUT_VALUES", 2 * 64)
    monkeypatch.setattr(executor.Executor, "advance", noted)
    assert sqnr(whole(batches[0]), fxq.quantize(model, batches, effort="fast")(batches[0])) > 60 and max(sizes) == 2


class Pooled(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.table, self.pool = nn.Embedding(10, 8), pool

    def forward(self, ids, mask):
        return self.pool(self.table(ids) * mask[..., None] + self.table.weight[0], mask)


@pytest.mark.parametrize(
    ("pool", "length"),
    [
        (lambda states, mask: states, 6),
        (lambda states, mask: (states * mask[..., None]).sum(1) / mask.sum(1, True), 6),
        (lambda states, mask: (states * mask[..., None]).mean(1), 12),  # the padding counts in the divisor
    ],
)
def test_padding_at_the_end_is_cut_only_where_it_changes_nothing(pool, length):
    model = Pooled(pool)
    ids, mask = torch.randint(10, (4, 12)), (torch.arange(12) < torch.tensor([[3], [5], [4], [2]])).long()
    graph = fxq.trace(model, (ids, mask), dynamic_shapes={"ids": [0, 1], "mask": [0, 1]})
    [batch] = batches_from(graph, [(ids, mask)])
    assert [tensor.shape[1] for tensor in without_idle_padding(graph, batch).inputs] == [length, length]


@pytest.mark.parametrize(
    ("pool", "skips"),
    [
        (lambda states, mask: states / states.norm(dim=2, keepdim=True), True),
        (lambda states, mask: (states * mask[..., None]).sum(1), True),
        (lambda states, mask: states.sum(1), False),  # the padding holds a vector of its own
        (lambda states, mask: states[..., 0], False),  # such an output is judged at the padding too
    ],
)
def test_linear_layers_skip_the_padding_only_where_it_changes_nothing(pool, skips):
    layer = nn.Linear(8, 8)
    model = Pooled(lambda states, mask: pool(layer(states), mask))
    model.layer = layer
    ids, mask = torch.randint(10, (4, 12)), (torch.arange(12) < torch.tensor([[3], [11], [4], [2]])).long()
    mask[2] = mask[2].flip(0)
    graph = fxq.trace(model, (ids, mask))
    [batch] = batches_from(graph, [(ids, mask)])
    batch = without_idle_padding(graph, batch)
    assert batch.skips_padding == skips
    [found], wanted = Executor(graph)(batch), model(ids, mask)
    torch.testing.assert_close(*map(batch.without_padding, (found, wanted)))
    assert found.isfinite().all()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_result_shares_no_memory_with_the_model(family):
    model, ids = tiny_decoder(family), torch.randint(100, (4, 12))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    quantized, traced = fxq.quantize(model, [ids], scheme="w8"), fxq.trace(model, ids)
    assert all(tensor.equal(before[name]) for name, tensor in model.state_dict().items())
    wanted = quantized(ids).logits, traced(ids).logits
    for weight in model.parameters():
        weight.data.zero_()
    assert all(tensor.is_contiguous() for tensor in quantized.state_dict().values())
    assert copy.deepcopy(quantized)(ids).logits.equal(wanted[0]) and traced(ids).logits.equal(wanted[1])
