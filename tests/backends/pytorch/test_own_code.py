"""A converted model is the user's own. The oracle is their float model."""

import copy
import io
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxq
from fxq.errors import SpeedWarning
from tests.support import Lambda, SmallResNet, images, mlp, noise, sqnr, tiny_decoder, uneven

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def float_share(converted, model):
    floats = (tensor for tensor in converted.state_dict().values() if tensor.is_floating_point())
    return sum(tensor.numel() for tensor in floats) / sum(weight.numel() for weight in model.parameters())


class Autoencoder(nn.Module):
    """Its latent channels differ widely, so equalization rescales them."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(3, 32, 3), uneven(nn.BatchNorm2d(32)), nn.ReLU(), nn.Conv2d(32, 32, 3))
        self.decoder = nn.Sequential(nn.Conv2d(32, 32, 3, groups=4), nn.ReLU(), nn.ConvTranspose2d(32, 3, 3))
        self.critic, self.gain, gains = nn.Linear(32, 1), 1.0, torch.logspace(-1.5, 1.5, 32)
        self.encoder[3].weight.data *= gains.view(-1, 1, 1, 1)
        self.decoder[0].weight.data /= gains.view(4, 1, 8).expand(4, 8, 8).reshape(32, 8, 1, 1)
        self.eval()

    def encode(self, x):
        return self.encoder(x).relu()

    def judge(self, x):
        return self.critic(self.encode(x).mean((2, 3)))

    def forward(self, x, scale=None):
        return self.gain * self.decoder(self.encode(x) * (scale or 1))


@pytest.fixture(scope="module")
def autoencoder():
    torch.manual_seed(0)
    model, batches = Autoencoder(), images()
    return model, fxq.quantize(model, batches, passes=["equalization"], effort="fast"), batches[0]


def test_methods_give_the_values_of_the_float_model_from_integers(autoencoder):
    model, quantized, x = autoencoder
    assert any(
        op.module == "encoder.3" and quantized.graph.plan[op].transform for op in quantized.graph.operations.values()
    )
    converted = quantized.convert()
    assert type(converted) is Autoencoder and isinstance(converted.encoder[0], nn.Conv2d)
    for twin in (
        converted,
        reloaded(converted),
        copy.deepcopy(converted),
        pickle.loads(pickle.dumps(quantized)).convert(),
    ):
        assert 30 < sqnr(model.encode(x), twin.encode(x)) < 70 and sqnr(model.judge(x), twin.judge(x)) > 25
        assert sqnr(model(x), twin.decoder(model.encode(x))) > 25 and twin(x).equal(converted(x))
    assert float_share(converted, model) < 0.15


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: setattr(model, "gain", 3.0),
        lambda model: model.decoder.append(nn.Sigmoid()),
        lambda model: model.encoder.register_forward_hook(lambda _, __, output: -output),
    ],
)
def test_the_graph_serves_only_the_model_and_the_arguments_that_were_captured(autoencoder, edit):
    model, quantized, x = autoencoder
    converted = quantized.convert()
    with warnings.catch_warnings(action="error"):
        assert sqnr(quantized(x), converted(x)) > 45
    with pytest.warns(SpeedWarning, match="without 'scale'"):
        assert sqnr(model(x, 0.5), converted(x, 0.5)) > 25
    edit(edited := copy.deepcopy(model)), edit(converted)
    assert sqnr(edited(x), converted(x)) > 25 > sqnr(edited(x), model(x))


def test_a_graph_whose_weights_were_edited_converts_without_the_models_code():
    quantized, x = fxq.quantize(mlp(8, 8), noise(16, 8), effort="fast"), torch.randn(4, 8)
    quantized.graph.variables["0.weight"].value = 0.5 * quantized.graph.variables["0.weight"].value
    assert not isinstance(converted := quantized.convert(), nn.Sequential) and sqnr(quantized(x), converted(x)) > 45


def test_a_hook_on_the_model_itself_applies_once():
    model, batches = mlp(8, 8), noise(16, 8)
    model.register_forward_hook(lambda _, __, output: output + 1)
    assert sqnr(model(batches[0]), fxq.quantize(model, batches, effort="fast").convert()(batches[0])) > 30


def test_a_sequential_keeps_its_children_and_a_closure_its_layer():
    model, batches = mlp(8, 16, 4), noise(16, 8)
    model.features = lambda x: model[0](x)
    quantized = fxq.quantize(model, batches, effort="fast")
    converted = quantized.convert()
    assert len(converted) == 3 and 30 < sqnr(model.features(batches[0]), converted.features(batches[0])) < 70
    assert pickle.loads(pickle.dumps(quantized)).convert()(batches[0]).equal(converted(batches[0]))


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.places = nn.Embedding(50, 32), nn.Parameter(torch.randn(6, 32))
        self.block = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, norm_first=True)
        self.recurrent, self.projection = nn.GRU(32, 32, batch_first=True), nn.Parameter(torch.randn(32, 32))
        self.eval()

    def embed(self, ids):
        return self.recurrent(self.block(self.table(ids) + self.places))[0] @ self.projection

    def forward(self, ids):
        return F.normalize(self.embed(ids), dim=-1)


def test_weights_inside_other_modules_are_held_once():
    model, ids = Tower(), torch.randint(50, (16, 6))
    converted = reloaded(fxq.quantize(model, [ids], effort="fast", passes=["smoothquant"]).convert())
    with torch.no_grad():
        assert 25 < sqnr(model.embed(ids), converted.embed(ids)) < 70
    assert float_share(converted, model) < 0.15


@pytest.mark.parametrize("tied", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_rotated_stream_comes_back_unturned(tied):
    model = Lambda(
        lambda m, ids: m.inner(ids, use_cache=False).logits, inner=tiny_decoder("llama", tie_word_embeddings=tied)
    )
    quantized = fxq.quantize(
        model, [ids := torch.randint(100, (8, 12))], scheme="w8", effort="fast", passes=["rotation"]
    )
    assert any(choice.transform for choice in quantized.graph.plan.values())
    converted = quantized.convert()
    assert 25 < sqnr(model.inner.model(ids)[0], converted.inner.model(ids)[0]) < 70
    assert float_share(converted, model) < 0.25


def test_layers_that_were_centred_and_widened_take_plain_inputs():
    model = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 640), nn.GELU(), nn.Linear(640, 32)).eval()
    model[0].bias.data[0], model[1].weight.data[:3] = 300, 100 * model[1].weight.data[:3]
    model[1].bias.data -= 300 * model[1].weight.data[:, 0]
    quantized = fxq.quantize(model, batches := noise(64, 32), scheme="w8a8")
    kinds = {kind for choice in quantized.graph.plan.values() if choice.transform for kind in choice.transform.kinds}
    converted, x = quantized.convert(), batches[0]
    assert {"shift", "copies"} <= kinds and float_share(converted, model) < 0.3
    assert sqnr(model(x), converted[3](converted[:3](x))) > sqnr(model(x), quantized(x)) - 1
    assert sqnr(converted[1](x := model[0](x)), F.linear(x, converted[1].weight, model[1].bias)) > 35


def branching(model, x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (model.layer(x),))


def test_models_of_every_kind_pickle():
    batches, ids = images(), torch.randint(100, (4, 8))
    partly = fxq.quantize(SmallResNet(), batches, submodules=["stem", "block"], effort="fast")
    forked = fxq.quantize(Lambda(branching, layer=nn.Linear(8, 8)), batches, effort="fast")
    for model in (partly, partly.convert(), forked, forked.convert()):
        assert reloaded(model)(batches[0]).equal(model(batches[0]))
    assert partly.head.out_features == 10
    converted = fxq.quantize(tiny_decoder("llama"), [ids], scheme="w8", effort="fast").convert()
    assert reloaded(converted).generate(ids, max_new_tokens=2).equal(converted.generate(ids, max_new_tokens=2))


def test_a_simulation_compiles_before_its_first_call():
    model, batches = mlp(8, 8), noise(16, 8)
    quantized = fxq.quantize(model, batches, effort="fast")
    assert sqnr(model(batches[0]), torch.compile(quantized, fullgraph=True, backend="eager")(batches[0])) > 30
