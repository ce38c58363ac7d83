"""The figure that `quantize` gives is the one that the user would measure, or it comes with a warning."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fxq
from fxq.execution.batches import Batch
from fxq.execution.excerpts import excerpt
from fxq.execution.figures import output_errors
from tests.support import UNREFINED, Lambda, SmallResNet, mlp, noise, sqnr, uneven

pytestmark = pytest.mark.filterwarnings("error::fxq.AccuracyWarning")


def errors_between(reference, actual, function=lambda m, x: x * 2):
    graph = fxq.trace(Lambda(function), reference)
    return output_errors(graph, *([excerpt(graph, [own], Batch((reference,)), 1)] for own in (reference, actual)))


def detector():
    def head(m, x):
        return torch.cat([640 * m.boxes(x).sigmoid(), m.scores(x).sigmoid()], 1).flatten(2)

    model = Lambda(head, boxes=nn.Conv2d(3, 4, 3), scores=nn.Conv2d(3, 3, 3))
    model.scores.weight.data *= 4
    model.scores.bias.data -= 4
    return model


@given(st.floats(-1000, 1000), st.integers(0, 100))
def test_a_common_offset_is_no_signal(offset, seed):
    signal, error = torch.randn(2, 50, 20, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    [found] = errors_between(signal + offset, signal + offset + error / 10)
    assert found.sqnr == pytest.approx(20, abs=1)


def test_logits_get_their_kl_divergence_and_agreement():
    logits, error = 3 * torch.randn(2000, 10), torch.randn(2000, 10)
    [found] = errors_between(logits, logits + error + torch.randn(2000, 1) * 50, lambda m, x: {"logits": x * 2})
    wanted, actual = (torch.distributions.Categorical(logits=own) for own in (logits, logits + error))
    assert found.kl == pytest.approx(float(torch.distributions.kl_divergence(wanted, actual).mean()), rel=1e-3)
    assert found.agreement == pytest.approx(float((logits.argmax(1) == (logits + error).argmax(1)).float().mean()))
    assert found.sqnr == pytest.approx(20 * math.log10(3), abs=0.5)


def test_a_few_dead_channels_are_no_group():
    values = torch.randn(100, 64)
    values[:, :2] *= 1e-6
    assert len(errors_between(values, values + 1e-3)) == 1


def test_scores_are_judged_apart_from_boxes():
    model, batches = detector(), noise(8, 3, 12, 12, count=6)
    with pytest.warns(fxq.AccuracyWarning, match="channels 4 to 6 of axis 1") as caught:
        quantized = fxq.quantize(model, batches, overrides={"scores": "w2a2"})
    wanted, actual = model(batches[0]), quantized(batches[0])
    assert sqnr(wanted, actual) > 30 and quantized.sqnr == pytest.approx(sqnr(wanted[:, 4:], actual[:, 4:]), abs=3)
    assert caught[0].filename == __file__ and fxq.analyze(quantized, batches).verdict.startswith("Far")


def test_a_budget_goes_by_the_worst_group():
    model, batches = detector(), noise(8, 3, 12, 12, count=6)
    quantized = fxq.quantize(model, batches, scheme=fxq.Scheme(fxq.Format(3), edge_bits=3), min_sqnr=22)
    assert sqnr(model(batches[0])[:, 4:], quantized(batches[0])[:, 4:]) > 22


def test_two_bit_logits_with_an_offset_warn():
    model = nn.Sequential(nn.Embedding(500, 32), nn.Linear(32, 500))
    model[1].bias.data -= 80
    scheme = fxq.Scheme(fxq.Format(2, symmetric=True, granularity="channel"), edge_bits=2)
    with pytest.warns(fxq.AccuracyWarning, match="same choice in"):
        assert fxq.quantize(model, [torch.randint(500, (8, 16)) for _ in range(6)], scheme=scheme).sqnr < 10


def test_an_output_of_another_size_is_never_exact():
    model = Lambda(lambda m, x: (y := m.a(x))[y > 0.1], a=nn.Linear(32, 256))
    with pytest.warns(fxq.AccuracyWarning, match="size differs"):
        assert fxq.quantize(model, noise(8, 32), overrides={"a": "w2a2"}).sqnr == 0


def test_the_user_names_the_outputs_that_count(path):
    model = Lambda(lambda m, x: {"main": m.a(x), "spare": m.b(x)}, a=nn.Linear(16, 16), b=nn.Linear(16, 16))
    options = {"batches": noise(8, 16), "overrides": {"b": "w2a2"}}
    with pytest.warns(fxq.AccuracyWarning, match="spare"):
        assert fxq.quantize(model, **options).sqnr < 15
    fxq.quantize(model, **options, outputs=["main"]).save(path)
    loaded = fxq.load(path)
    assert loaded.sqnr > 30 and [error.name for error in loaded.output_errors] == ["main"]
    assert fxq.analyze(loaded, options["batches"]).verdict.startswith("Close")
    with pytest.raises(fxq.FxqError, match="Unknown output 'man'"):
        fxq.quantize(model, **options, outputs=["man"])


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, source, attention_mask, target):
        return 0.01 * (self.encode(source.tanh()) * attention_mask[..., None]).sum(1, True) + self.decode(2 * target)


class Tagger(nn.Module):
    def __init__(self, real):
        super().__init__()
        self.tags, self.real = nn.Linear(8, 8), real

    def forward(self, x, padding_mask):
        return self.tags(x) * (padding_mask == self.real)[..., None]


def test_a_mask_spares_the_sequences_of_other_inputs():
    model, mask = Translator(), (torch.arange(6) < 3).long().repeat(8, 1)
    batches = [(x, mask, x.flip(0) * (10 - 9 * mask[..., None])) for x in noise(8, 6, 8)]
    quantized = fxq.quantize(model, batches)
    assert 25 < sqnr(model(*batches[0]), quantized(*batches[0])) == pytest.approx(quantized.sqnr, abs=4)


@pytest.mark.parametrize("real", [True, False])
def test_padding_shapes_no_range_whichever_value_marks_it(real):
    model, is_real = Tagger(real), (torch.arange(6) < 4).repeat(8, 1)
    batches = [(x.where(is_real[..., None], 1000), is_real == real) for x in noise(8, 6, 8)]
    inner = Lambda(lambda m, both: m.tagger(both[0] + 0.1, both[1]), tagger=model)
    assert sqnr(inner(batches[0]), fxq.quantize(inner, [(own,) for own in batches])(batches[0])) > 30


@pytest.mark.parametrize("batches", [[torch.zeros(8, 3, 8, 8)] * 4, [torch.randn(1, 3, 8, 8)] * 8])
def test_constant_data_warns(batches):
    with pytest.warns(fxq.AccuracyWarning, match="constant in 'image'"):
        fxq.quantize(SmallResNet(), batches)


@pytest.mark.parametrize("options", [{}, {"scheme": "w4a8", "effort": "best", "steps": 4}])
def test_a_layer_that_calibration_never_reached_keeps_a_float_input(options):
    def route(m, x):
        result = torch.zeros_like(x)
        for expert, chosen in ((m.common, x[:, 0] < 50), (m.rare, x[:, 0] >= 50)):
            result = result.index_put((rows := chosen.nonzero()[:, 0],), expert(x[rows]))
        return result

    model, batches = Lambda(route, common=nn.Linear(16, 16), rare=nn.Linear(16, 16)), noise(8, 16, count=6)
    quantized = fxq.quantize(model, batches, **options)
    assert "never reached rare" in quantized.summary()
    assert sqnr(model(batches[0] + 60), quantized(batches[0] + 60)) > 30


@pytest.mark.parametrize("store", [nn.Buffer, lambda rates: nn.Parameter(rates, requires_grad=False)])
@pytest.mark.parametrize("function", [torch.sin, lambda x: (x.square() + 1e-6).log()])
def test_a_fixed_matrix_before_a_sine_or_logarithm_stays_float(store, function):
    model = Lambda(lambda m, x: m.out(function(x @ m.rates)), rates=store(torch.rand(4, 16)), out=nn.Linear(16, 16))
    quantized = fxq.quantize(model, batches := [1000 * x for x in noise(16, 4)])
    assert sqnr(model(batches[0]), quantized(batches[0])) > 30 and "a fixed matrix" in quantized.summary()


def test_a_trained_layer_before_a_sine_is_quantized():
    model = Lambda(lambda m, x: m.b(m.a(x).sin()), a=nn.Linear(8, 8), b=nn.Linear(8, 8)).requires_grad_(False)
    assert "2 of 2 layers" in fxq.quantize(model, noise(8, 8)).summary()


def test_state_in_an_attribute_is_refused_and_the_model_is_left_as_it_was():
    def remember(m, x):
        steps, m.state = m.gru(x, m.state)
        return steps

    model = Lambda(remember, gru=nn.GRU(8, 8, batch_first=True), state=None)
    with pytest.raises(fxq.FxqError, match="keeps state"):
        fxq.quantize(model, noise(4, 2, 8))
    assert model.state is None


def test_comparing_with_the_model_changes_neither_it_nor_the_random_state():
    def count(m, x):
        m.calls += 1
        return m.a(x)

    model, batches = Lambda(count, a=nn.Linear(8, 8), calls=nn.Buffer(torch.zeros(()))), noise(8, 8)
    before = torch.get_rng_state()
    fxq.quantize(model, batches)
    assert model.calls == 0 and torch.get_rng_state().equal(before)


def test_a_model_that_magnifies_rounding_warns_and_caps_the_figure():
    model = Lambda(lambda m, x: (m.norm(m.a(x)) * 1e7).sin(), a=nn.Conv2d(3, 4, 3), norm=uneven(nn.BatchNorm2d(4)))
    with pytest.warns(fxq.AccuracyWarning) as caught:
        quantized = fxq.quantize(model, noise(8, 3, 6, 6), effort="fast")
    assert "captured graph differs" in str(caught[0].message) and quantized.output_errors[-1].worst_db < 20


def weight_bits(partly):
    return {
        path: op["weight"].quantizer.format.bits
        for path, part in partly.parts.items()
        for op in part.graph.operations.values()
        if op.type == "linear"
    }


@pytest.mark.parametrize("submodules", [[nn.Linear], ["*"], ["0", "[24]", "6"]])
def test_first_and_last_are_those_of_the_whole_model(submodules):
    partly = fxq.quantize(mlp(64, 64, 64, 64, 64), noise(8, 64), scheme="w4", submodules=submodules, effort="fast")
    assert weight_bits(partly) == {"0": 8, "2": 4, "4": 4, "6": 8}


def test_each_head_is_a_last_layer():
    layers = {name: nn.Linear(64, 64) for name in ("stem", "body", "one", "other")}
    model = Lambda(lambda m, x: (m.one(y := m.body(m.stem(x)).relu()), m.other(y)), **layers)
    partly = fxq.quantize(model, noise(8, 64), scheme="w4", submodules=["body", "one", "other"], effort="fast")
    assert weight_bits(partly) == {"body": 4, "one": 8, "other": 8}


def best_rows(m, x):
    rows = m.head(x).flatten(2).mT
    scores, best = rows[..., 4].sigmoid().topk(20)
    return rows[..., :4].gather(1, best[..., None].expand(-1, -1, 4)), scores


def rows_above_a_threshold(m, x):
    rows = m.head(x).flatten(2).mT.flatten(0, 1)
    return rows[rows[:, 4] > 0.6]


@pytest.mark.parametrize("choose", [best_rows, rows_above_a_threshold])
def test_chosen_rows_are_matched_before_they_are_compared(choose):
    model, batches = Lambda(choose, head=nn.Conv2d(3, 5, 3)), noise(8, 3, 16, 16)
    quantized = fxq.quantize(model, batches)
    assert quantized.sqnr > 20 and quantized.output_errors[-1].agreement > 0.9
    with pytest.warns(fxq.AccuracyWarning):
        assert fxq.quantize(model, batches, overrides={"head": "w2a2"}, effort="fast").sqnr < 12


@given(st.integers(0, 100), st.integers(0, 10))
def test_the_order_of_chosen_rows_does_not_count_and_lost_ones_do(seed, lost):
    random = torch.Generator().manual_seed(seed)
    rows = torch.randn(1, 50, 32, generator=random)
    rows[:, 45:] = 0  # padding
    actual = rows + 100 * (torch.arange(50) < lost)[:, None] * torch.randn(1, 50, 32, generator=random).sign() / 30
    actual[:, :45] = actual[:, torch.randperm(45, generator=random)]
    values, choice = errors_between(rows, actual, lambda m, x: x.sort(1).values)
    assert values.sqnr == math.inf and choice.agreement == pytest.approx(1 - lost / 50)


def test_blame_and_advice_go_to_the_output_that_fails():
    heads = {"scores": nn.Conv2d(8, 3, 3), "boxes": nn.Conv2d(8, 4, 3)}
    model, batches = Lambda(lambda m, x: {"s": m.scores(x), "b": m.boxes(x)}, **heads), noise(8, 8, 8, 8)
    model.scores.weight.data *= 0.01
    model.scores.bias.data.fill_(-4.6)
    with pytest.warns(fxq.AccuracyWarning, match=r"worst layers are scores.*overrides={'scores': 'float'} gains"):
        quantized = fxq.quantize(model, batches, **UNREFINED)
    assert fxq.analyze(quantized, batches).layers[0].name == "scores"


def test_a_budget_of_zero_decibels_is_a_budget():
    model = Lambda(lambda m, x: m.b(m.a(x) + 1000), a=nn.Linear(16, 16), b=nn.Linear(16, 16))
    model.b.bias.data = -1000 * model.b.weight.data.sum(1)  # so the rounding of the weights drowns the signal
    options = {"effort": "fast", "scheme": "w4a4"}
    with pytest.warns(fxq.AccuracyWarning):
        assert fxq.quantize(model, noise(8, 16), **options).sqnr < 0
    assert fxq.quantize(model, noise(8, 16), min_sqnr=0, **options).sqnr >= 0
