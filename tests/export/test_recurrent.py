"""Recurrent layers in the graph and in the file, at other lengths and batch sizes than the example's."""

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

import fxq
from tests.support import Lambda, check_export, export_float, node_types, noise, run, sqnr


class Stateful(nn.Module):
    """Takes its state batch first, as a caller who keeps one for each stream would."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def states(self, batch):
        count = self.layer.num_layers * (1 + self.layer.bidirectional)
        widths = [self.layer.proj_size or self.layer.hidden_size, self.layer.hidden_size]
        return [torch.randn(batch, count, width).tanh() for width in widths[: 1 + isinstance(self.layer, nn.LSTM)]]

    def forward(self, steps, states):
        states = [state.transpose(0, 1).contiguous() for state in states]
        return self.layer(steps, tuple(states) if isinstance(self.layer, nn.LSTM) else states[0])


class Together(nn.ModuleList):
    def forward(self, steps, states):
        return [layer(steps, own) for layer, own in zip(self, states, strict=True)]


def test_every_kind_of_layer_takes_any_length_and_carries_its_state(path):
    layers = [
        nn.RNN(6, 8, 2, bidirectional=True, batch_first=True),
        nn.RNN(6, 8, nonlinearity="relu", bias=False, batch_first=True),
        nn.GRU(6, 8, 2, batch_first=True),
        nn.LSTM(6, 8, 2, proj_size=4, bidirectional=True, batch_first=True),
        nn.LSTM(6, 8, proj_size=4, bias=False, batch_first=True),
    ]
    model = Together(map(Stateful, layers)).eval()

    def batch(size, length):
        return torch.randn(size, length, 6), [layer.states(size) for layer in model]

    quantized = fxq.quantize(model, [batch(3, 5), batch(3, 5)], effort="fast")
    check_export(model, quantized, path, *batch(2, 9), least_db=35, nearer_db=40)
    single = batch(1, 1)
    assert sqnr(quantized(*single), run(path, *single)) > 80
    assert (node_types(path)["RNN"], node_types(path)["LSTM"]) == (5, 5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("scheme", ["w8a8", "w8", "w4"])
@pytest.mark.parametrize("opset", [13, 21])
def test_a_projection_and_a_plain_rnn_with_time_first(scheme, opset, path):
    model = Lambda(lambda m, x: m.b(m.a(x)[0])[0], a=nn.LSTM(32, 64, proj_size=32), b=nn.RNN(32, 32))
    quantized = fxq.quantize(model, noise(5, 3, 32), scheme=scheme, effort="fast")
    quantized.export(path, opset=21 if scheme == "w4" else opset)
    unseen = torch.randn(9, 2, 32)
    assert sqnr(quantized(unseen), run(path, unseen)) > 80


class Packing(nn.Module):
    def __init__(self, layer, between=lambda packed: packed, pads_to_input=True):
        super().__init__()
        self.layer, self.between, self.pads_to_input = layer, between, pads_to_input
        self.head = nn.Linear((layer.proj_size or layer.hidden_size) * (1 + layer.bidirectional), 4)
        self.eval()

    def forward(self, steps, lengths):
        packed = rnn.pack_padded_sequence(steps, lengths.cpu(), batch_first=True, enforce_sorted=False)
        packed, state = self.layer(self.between(packed))
        total = steps.shape[1] if self.pads_to_input else None
        padded, lengths = rnn.pad_packed_sequence(packed, batch_first=True, padding_value=0.5, total_length=total)
        return self.head(padded), lengths, state


def ragged(*lengths, steps):
    return torch.randn(len(lengths), steps, 6), torch.tensor(lengths)


def centred(packed):
    return packed._replace(data=packed.data - packed.data.mean(0))


def doubled_in_place(packed):
    packed.data.mul_(2)
    return packed


PACKINGS = [
    pytest.param(lambda: Packing(nn.LSTM(6, 8, 2, bidirectional=True)), id="lstm"),
    pytest.param(lambda: Packing(nn.GRU(6, 8), centred, pads_to_input=False), id="rows read, padded to the longest"),
    *(
        pytest.param(make, id=name, marks=pytest.mark.exhaustive)
        for name, make in {
            "projection": lambda: Packing(nn.LSTM(6, 8, proj_size=4, bias=False, bidirectional=True)),
            "rows written": lambda: Packing(nn.RNN(6, 8, bidirectional=True), doubled_in_place),
        }.items()
    ),
]


@pytest.mark.parametrize("make", PACKINGS)
@pytest.mark.sampled(2)
def test_packed_sequences_end_at_their_own_lengths(make, path):
    export_float(model := make(), ragged(2, 5, 3, steps=5), path)
    for batch in (ragged(4, 1, 7, 4, steps=9), ragged(2, steps=2)):
        assert sqnr(model(*batch), run(path, *batch)) > 90


@pytest.mark.exhaustive
def test_a_packed_model_quantizes_saves_and_has_no_shapes_that_depend_on_data(path):
    model = Packing(nn.LSTM(6, 8, bidirectional=True))
    fxq.quantize(model, [ragged(2, 5, 3, steps=5) for _ in range(8)]).save(path.with_suffix(".fxq"))
    check_export(model, fxq.load(path.with_suffix(".fxq")), path, *ragged(4, 1, 6, 4, steps=7), least_db=35)
    assert not node_types(path)["NonZero"]
    assert "check_forward_args" not in vars(model.layer)


def test_a_sequence_that_was_packed_outside_is_refused():
    packed = rnn.pack_padded_sequence(torch.randn(4, 2, 6), torch.tensor([4, 2]))
    model = Lambda(lambda m, x: m.gru(rnn.PackedSequence(x, packed.batch_sizes))[1], gru=nn.GRU(6, 8))
    with pytest.raises(fxq.FxqError, match="call pack_padded_sequence in its forward"):
        fxq.trace(model, packed.data)
