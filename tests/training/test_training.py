import copy
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import fxq
from tests.support import Lambda, SmallResNet, check_export, images, mlp, noise, run, small_bert, sqnr, tokens, uneven


def train(model, batches, optimizer=None, teacher=None):
    optimizer, losses = optimizer or torch.optim.Adam(model.parameters(), 1e-3), []
    for batch in batches:
        optimizer.zero_grad()
        output = model(batch)
        losses.append(F.mse_loss(output, teacher(batch)) if teacher else output.square().mean())
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


def scales(trainable):
    return {op.name: op.quantizer.scale for op in trainable.graph.operations.values() if op.quantizer}


def changed(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize("scheme", ["w8a8", "w4a4", "w4", "w8a8-dynamic", "fp8"])
def test_starts_from_the_post_training_result(scheme):
    model, batches = SmallResNet(), images()
    trainable = fxq.prepare_qat(model, batches, scheme=scheme, effort="fast").eval()
    expected = fxq.quantize(model, batches, scheme=scheme, effort="fast")(batches[0])
    assert sqnr(expected, trainable(batches[0])) > sqnr(model(batches[0]), expected) + 20


def off_centre(count):
    return [torch.rand(64, 6) * torch.tensor([8.0] + [1] * 5) + torch.tensor([40, -25] * 3) for _ in range(count)]


def test_inputs_far_from_zero_are_centred_as_after_post_training(path):
    model, [unseen, *seen] = mlp(6, 3), off_centre(9)
    fast, default = (sqnr(model(unseen), fxq.quantize(model, seen, effort=e)(unseen)) for e in ("fast", "balanced"))
    assert default > fast + 10
    check_export(model, fxq.prepare_qat(model, seen).eval(), path, unseen, least_db=default - 1)


@pytest.mark.parametrize("bias", [True, False])
def test_centring_changes_neither_dropout_nor_gradients(bias):
    model, batches = nn.Sequential(nn.Dropout(0.35), nn.Linear(6, 3, bias)), off_centre(4)
    trainable = fxq.prepare_qat(model, batches).configure(enabled=False)
    losses = []
    for network in (model, trainable):
        torch.manual_seed(1)
        losses.append(train(network, batches, torch.optim.SGD(network.parameters(), 1e-4)))
    torch.testing.assert_close(*losses, rtol=1e-4, atol=0)


@pytest.mark.parametrize("options", [{}, {"scales": "averaged"}, {"batch_norm": "updated"}])
@pytest.mark.sampled(2)
def test_training_wins_accuracy_back_and_exports_as_simulated(options, path):
    model, [unseen, *seen] = SmallResNet(), images(13)
    torch.optim.swa_utils.update_bn(seen, model)
    before = copy.deepcopy(model.state_dict())
    trainable = fxq.prepare_qat(model, seen, scheme="w2a4", effort="fast", **options)
    start = sqnr(model(unseen), trainable.eval()(unseen))

    train(trainable.train(), seen * 6, teacher=trainable.teacher)

    check_export(model, trainable.eval(), path, unseen, least_db=start + 3, nearer_db=10)
    assert not changed(before, model.state_dict())


def test_parameters_keep_their_names_and_all_get_gradients():
    model, batches = SmallResNet(), images()
    model.head.bias.requires_grad = False
    trainable = fxq.prepare_qat(model, batches)
    trainable(batches[0][:3]).sum().backward()

    named = dict(trainable.named_parameters())
    assert [name for name in named if "log_gain" not in name] == [f"model.{n}" for n, _ in model.named_parameters()]
    assert [name for name, parameter in named.items() if parameter.grad is None] == ["model.head.bias"]


def test_switched_off_it_trains_exactly_like_the_model():
    members = {"conv": nn.Conv2d(3, 8, 3), "norm": uneven(nn.BatchNorm2d(8, eps=0.1, momentum=0.3))}
    members |= {"drop": nn.Dropout(0.35), "fc": nn.Linear(288, 4)}
    model = Lambda(lambda m, x: m.fc(m.drop(m.norm(m.conv(x)).relu().flatten(1))), **members).train()
    batches = images()
    trainable = fxq.prepare_qat(model, batches, batch_norm="updated").configure(enabled=False)

    losses = []
    for network in (model, trainable):
        torch.manual_seed(1)
        losses.append(train(network, batches, torch.optim.SGD(network.parameters(), 0.01)))
    torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
    torch.testing.assert_close(trainable.model.norm.running_var, model.norm.running_var)


def test_batch_norm_statistics_are_frozen_by_default_or_when_asked():
    model, batches = SmallResNet(), images()
    late = fxq.prepare_qat(model, batches, batch_norm="updated").configure(batch_norm="frozen")
    for trainable in (fxq.prepare_qat(model, batches), late):
        train(trainable, batches)
        assert torch.equal(trainable.state_dict()["model.stem.1.running_mean"], model.stem[1].running_mean)


def test_scales_freeze_and_quantization_switches_off_by_path(path):
    model, batches = mlp(6, 8, 8, 3), noise(8, 6)
    trainable = fxq.prepare_qat(model, batches, effort="fast").configure("2", scales="frozen")
    before = scales(trainable.configure("4", enabled=False))
    train(trainable, batches)

    assert len(changed(before, scales(trainable))) == 3 and len(before) == 6
    assert "2 of 3 layers" in trainable.summary()
    check_export(trainable.teacher, trainable.eval(), path, batches[0], least_db=10)
    with pytest.raises(fxq.FxqError, match="matches none"):
        trainable.configure("head", enabled=False)


def test_averaged_scales_follow_the_data():
    trainable = fxq.prepare_qat(mlp(6, 3), batches := noise(64, 6), effort="fast", scales="averaged")
    before = trainable.graph.operations["_0_linear"]["input"].quantizer.scale
    with torch.no_grad():
        for step in range(500):
            trainable(batches[0] * (1 if step < 20 else 3))
    assert trainable.graph.operations["_0_linear"]["input"].quantizer.scale / before == pytest.approx(3, rel=0.02)


def test_branches_on_training_work(path):
    def forward(m, x):
        x = m.first(x).relu()
        keep = torch.rand(x.shape[0], 1).lt(0.5) / 0.5 if m.training else 1
        x = x + m.block(x) * keep
        return (m.head(x), m.auxiliary(x)) if m.training else m.head(x)

    model = Lambda(forward, first=nn.Linear(6, 8), block=mlp(8, 8, 8), head=nn.Linear(8, 3), auxiliary=nn.Linear(8, 3))
    trainable = fxq.prepare_qat(model, batches := noise(8, 6))

    (first, auxiliary), (second, _) = trainable(batches[0]), trainable(batches[0])
    auxiliary.sum().backward()
    assert not torch.equal(first, second) and trainable.model.auxiliary.weight.grad.any()
    check_export(model, trainable.eval(), path, batches[0])


@pytest.mark.exhaustive
def test_tied_weights_stay_tied(path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50, **sizes))
    batches = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (4, 4, 8))]
    trainable = fxq.prepare_qat(model, batches)
    optimizer = torch.optim.Adam(trainable.parameters(), 1e-2)
    losses = []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(trainable(**batches[0]).loss)
        losses[-1].backward()
        optimizer.step()

    assert losses[-1] < losses[0] - 0.5
    assert sum(parameter.shape == (50, 32) for parameter in trainable.parameters()) == 1
    trainable.eval().export(path)
    assert sqnr(trainable(ids := batches[0]["input_ids"]).logits, run(path, ids)) > 40


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_nearly_the_same_gradients(dtype):
    trainable = fxq.prepare_qat(SmallResNet(), batches := images())
    gradients = []
    for enabled in (False, True):
        with torch.autocast("cpu", dtype, enabled):
            loss = trainable(batches[0]).float().square().sum()
        gradients.append(torch.autograd.grad(loss, list(trainable.model.parameters())))
    assert 20 < sqnr(*gradients) < 120


def test_accumulated_gradients_are_those_of_one_large_batch():
    trainable = fxq.prepare_qat(SmallResNet(), batches := images())
    whole = torch.autograd.grad(trainable(torch.cat(batches)).sum(), list(trainable.parameters()))
    for batch in batches:
        trainable(batch).sum().backward()
    assert sqnr(list(whole), [parameter.grad for parameter in trainable.parameters()]) > 50


@pytest.mark.parametrize("options", [{}, {"scales": "averaged", "batch_norm": "updated"}])
@pytest.mark.sampled(2)
def test_compiles_as_one_graph(options):
    eager = fxq.prepare_qat(SmallResNet(), batches := images(), **options)
    compiled = torch.compile(copy.deepcopy(eager), fullgraph=True, backend="aot_eager")
    steps = [*batches[:2], batches[2][:5]]
    torch.testing.assert_close(train(compiled, steps), train(eager, steps), rtol=1e-3, atol=0)


@pytest.mark.exhaustive
def test_a_transformer_compiles_as_one_graph():
    batches = [tokens(8) | {"labels": torch.tensor([0, 1, 1, 0])} for _ in range(4)]
    trainable = fxq.prepare_qat(small_bert("BertForSequenceClassification"), batches).eval()
    compiled = torch.compile(trainable, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(**batches[0]).loss, trainable(**batches[0]).loss)


@pytest.mark.parametrize("options", [{}, {"scales": "averaged", "batch_norm": "updated"}])
def test_a_resumed_run_continues_bit_for_bit_and_exporting_disturbs_nothing(options, path):
    model, batches = SmallResNet(), images(24)
    first = fxq.prepare_qat(model, batches[:4], scheme="w4a4", **options)
    train(first, batches[:18], optimizer := torch.optim.Adam(first.parameters()))
    first.configure("head", scales="frozen")
    torch.save([first.state_dict(), optimizer.state_dict()], path.with_suffix(".pt"))
    first.export(path)
    first.save(path.with_suffix(".fxq"))

    second = fxq.prepare_qat(model, batches[4:8], scheme="w4a4", **options)
    resumed = torch.optim.Adam(second.parameters())
    for owner, state in zip((second, resumed), torch.load(path.with_suffix(".pt")), strict=True):
        owner.load_state_dict(state)
    assert sqnr(second.eval()(batches[0]), fxq.load(path.with_suffix(".fxq"))(batches[0])) > 60
    assert torch.equal(train(first, batches[18:], optimizer), train(second.train(), batches[18:], resumed))


def test_a_run_resumes_whatever_batches_prepared_it():
    def prepared(batches):
        torch.manual_seed(0)
        return fxq.prepare_qat(nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4)), batches).eval()

    plain = noise(8, 16, count=8)
    spiky = [batch * torch.tensor([50.0] + [1] * 15) + 100 for batch in plain]
    first, second = prepared(spiky), prepared(plain)
    second.load_state_dict(first.state_dict())
    assert torch.equal(first(spiky[0]), second(spiky[0]))


def test_a_checkpoint_without_centres_resumes():
    state = safetensors.torch.load_file(Path(__file__).parents[1] / "saved" / "checkpoint.safetensors")
    batch, expected = state.pop("input"), state.pop("output")
    trainable = fxq.prepare_qat(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)), off_centre(4)).eval()
    trainable.load_state_dict(state)
    torch.testing.assert_close(trainable(batch), expected)


def test_calibration_observes_the_calls_of_a_loop():
    model, batches = mlp(6, 8, 3), noise(8, 6)
    with fxq.record(model) as calls:
        train(model, batches)
    model(batches[0])
    recorded, direct = (fxq.quantize(model, given) for given in (calls, batches))
    assert len(calls) == 4 and torch.equal(recorded(batches[0]), direct(batches[0]))
