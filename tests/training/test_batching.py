"""The batches of a GPU, run on the CPU. The oracle is autograd through each quantizer alone."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxq
from fxq.training import batching
from tests.support import Lambda, SmallResNet, images, mlp, noise, small_bert, sqnr, tokens


def step(trainable, call):
    """The results of one, and what it leaves in the model."""
    torch.manual_seed(1)
    trainable.zero_grad()
    (output := call(trainable)).square().sum().backward()
    gradients = {f"{name}.grad": parameter.grad for name, parameter in trainable.named_parameters()}
    return {"output": output, **gradients, **dict(trainable.named_buffers())}


@pytest.fixture
def compare(monkeypatch):
    def check(trainable, call, steps=1):
        """Returns how many layers each batch held."""
        batched, sizes, round_layers = copy.deepcopy(trainable), [], batching.round_layers
        expected = [step(trainable, call) for _ in range(steps)][-1]
        with monkeypatch.context() as patch:
            patch.setattr(batching, "DEVICE_TYPES", ("cpu",))
            patch.setattr(batching, "round_layers", lambda *args: sizes.append(len(args[0])) or round_layers(*args))
            actual = [step(batched, call) for _ in range(steps)][-1]
        for name, wanted in expected.items():
            tolerance = 0 if wanted is None else 1e-3 * wanted.abs().max().item() + 1e-6
            torch.testing.assert_close(actual[name], wanted, rtol=0, atol=tolerance, msg=name)
        return sizes

    return check


def disturbed(trainable):
    """As after training: scales that clip, and weights that have left their calibration."""
    with torch.no_grad():
        for name, parameter in trainable.named_parameters():
            parameter.add_(0.02 * torch.randn_like(parameter) - 0.02 * name.endswith("log_gain"))
    return trainable


def test_a_convolutional_network_in_each_mode(compare):
    model, batches = SmallResNet(), images()
    with torch.no_grad():
        model.stem[1].weight[:4] *= -1
    trainable = disturbed(fxq.prepare_qat(model, batches, scheme="w4a4"))
    for settings in ({}, {"batch_norm": "updated"}, {"scales": "averaged"}, {"scales": "frozen"}):
        assert compare(trainable.configure(**settings), lambda net: net(batches[0]), steps=2) == [2] * 4
    trainable.configure(scales="learned").configure("stem", enabled=False).to(memory_format=torch.channels_last)
    assert compare(trainable, lambda net: net(batches[0].to(memory_format=torch.channels_last))) == [2, 1]


def test_a_transformer_whose_pooler_gets_no_gradient(compare):
    trainable = disturbed(fxq.prepare_qat(small_bert(), batches := [tokens(9) for _ in range(4)]))
    assert compare(trainable, lambda net: net(**batches[0])[0]) == [8, 1]


def test_layers_that_are_checkpointed_changed_or_skipped_leave_the_batch(compare):
    def forward(m, x):
        x = m.a(x)
        if m.training:
            with torch.no_grad():
                m.d.weight.mul_(0.9)
        for layer, reentrant in ((m.b, True), (m.c, False)):
            x = checkpoint(layer, x, use_reentrant=reentrant) if m.training else layer(x)
        return m.d(x) if m.training else m.skipped(m.d(x))

    model = Lambda(forward, **{name: nn.Linear(6, 6) for name in ("a", "b", "c", "d", "skipped")})
    trainable = fxq.prepare_qat(model, batches := noise(8, 6), effort="fast")
    assert compare(trainable, lambda net: net(batches[0]), steps=2) == [5, 2]


def test_separate_losses_and_a_gradient_penalty(compare):
    def call(net):
        policy, value = net(x := batches[0].clone().requires_grad_())
        policy.sum().backward()
        return torch.autograd.grad(F.softplus(value).sum(), x, create_graph=True)[0]

    model = Lambda(lambda m, x: (m.actor(x), m.critic(x.sin())), actor=mlp(6, 8, 3), critic=mlp(6, 8, 1))
    trainable = fxq.prepare_qat(model, batches := noise(8, 6), effort="fast")
    assert compare(trainable, call) == [2, 2]


@pytest.mark.parametrize("devices", [(), ("cpu",)])
def test_dead_channels_of_a_norm_give_finite_gradients(devices, monkeypatch):
    monkeypatch.setattr(batching, "DEVICE_TYPES", devices)
    model, batches = SmallResNet(), images()
    with torch.no_grad():
        model.stem[1].weight[:3] = torch.tensor([0, 1e-25, -1e-41])
        model.stem[1].bias[:3] = 0.5
    trainable = fxq.prepare_qat(model, batches, effort="fast")
    expected, actual = (step(net, lambda net: net(batches[0])) for net in (model, trainable))
    assert all(tensor.isfinite().all() for tensor in actual.values())
    assert sqnr(expected["stem.1.weight.grad"][:3], actual["model.stem.1.weight.grad"][:3]) > 15


def test_a_nan_shows_in_the_gradient_of_its_scale(monkeypatch):
    monkeypatch.setattr(batching, "DEVICE_TYPES", ("cpu",))
    trainable = fxq.prepare_qat(mlp(6, 3), noise(8, 6), effort="fast")
    found = step(trainable, lambda net: net(torch.full((2, 6), torch.nan)))
    assert found["quantizers.0_activation.log_gain.grad"].isnan()
