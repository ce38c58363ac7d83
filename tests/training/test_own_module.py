"""The model that trains is the user's own. The oracle is their float model, or the graph that is exported."""

import copy
import threading

import peft
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxq
from tests.hard_models import CASES
from tests.support import Lambda, SmallResNet, images, mlp, noise, outputs, run, sqnr, tiny_decoder, uneven

QUICK = ("multihead_attention", "shared_conv_own_bns", "inplace_through_alias", "slice_assignment", "half_precision")


def gradients(model, *inputs):
    model.zero_grad()
    result = model(*inputs)
    getattr(result, "logits", result).square().sum().backward()
    return [parameter.grad.clone() for parameter in model.parameters()]


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.exhaustive) for name in CASES]
)
def test_eval_computes_what_the_exported_graph_does(name):
    if (case := CASES[name]()).expect == "works":
        trainable = fxq.prepare_qat(case.model, case.batches).eval()
        assert sqnr(outputs(trainable.graph, case.batches), outputs(trainable, case.batches)) > 55


def test_types_hooks_and_what_cannot_be_copied_stay():
    class Recorder:
        def __init__(self):
            self.seen = []

        def note(self, module, inputs, output):
            self.seen.append(output)

    model, recorder, batches = SmallResNet(), Recorder(), images()
    model.lock = threading.Lock()
    model.stem[0].register_forward_hook(recorder.note)
    trainable = fxq.prepare_qat(model, batches, effort="fast").eval()
    model(batches[0]), trainable(batches[0])

    assert [type(part) for part in trainable.model.modules()] == [type(part) for part in model.modules()]
    assert 30 < sqnr(*recorder.seen[-2:]) < 60  # before the BatchNorm, as in float


def test_a_custom_backward_is_kept():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: -gradient)

    model = Lambda(
        lambda m, x: F.linear(m.a(x), Reverse.apply(m.w)), a=nn.Linear(8, 8), w=nn.Parameter(torch.randn(4, 8))
    )
    trainable = fxq.prepare_qat(model, batches := noise(8, 8))
    assert 25 < sqnr(gradients(model, batches[0]), gradients(trainable.model, batches[0])) < 70


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_function_meets_its_quantizers_again(reentrant):
    def forward(m, x):
        def block(x):
            return m.relu(x + m.b(m.relu(m.a(x))))

        x = m.relu(m.first(x))
        return m.last(checkpoint(block, x, use_reentrant=reentrant) if m.saves else block(x))

    layers = {name: nn.Conv2d(3, 3, 3, padding=1) for name in ("first", "a", "b", "last")}
    trainable = fxq.prepare_qat(
        Lambda(forward, relu=nn.ReLU(), saves=False, **layers), batches := images(), scheme="w4a4", effort="fast"
    )
    plain = gradients(trainable, batches[0])
    trainable.model.saves = True
    assert sqnr(plain, gradients(trainable, batches[0])) > 100


def test_transformers_checkpointing_and_generation():
    model, ids = tiny_decoder("llama"), torch.randint(100, (4, 8))
    trainable = fxq.prepare_qat(model, [ids], effort="fast")
    plain, calls = gradients(trainable, ids), []
    trainable.model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(None))
    trainable.gradient_checkpointing_enable()
    assert sqnr(plain, gradients(trainable, ids)) > 100 and len(calls) == 2
    assert trainable.eval().model.generate(ids, max_new_tokens=2, min_new_tokens=2).shape == (4, 10)


def test_calls_that_only_training_makes_displace_no_quantizer():
    def forward(m, x):
        x = m.a(x).relu()
        if m.training:
            m.noted = (x + 1000).relu()
        return m.c((x + m.b(x)).relu())

    model = Lambda(forward, **{name: nn.Conv2d(3, 3, 1) for name in "abc"})
    trainable = fxq.prepare_qat(model, batches := images(), effort="fast")
    assert sqnr(trainable(batches[0]), trainable.eval()(batches[0])) > 45 and trainable.model.noted.min() >= 1000


def test_targets_of_any_form_are_not_inputs_of_the_file(path):
    class Detector(nn.Linear):
        def forward(self, x, targets):
            found = super().forward(x)
            return (
                sum(target["boxes"].sum() * found.sum() for target in targets if target["boxes"].sum() > 0)
                if self.training
                else found
            )

    batches = [(x, [{"boxes": torch.rand(count, 4)}] * count) for count, x in enumerate(noise(8, 6), 1)]
    trainable = fxq.prepare_qat(Detector(6, 4), batches)
    trainable(*batches[1]).backward()
    trainable.eval().export(path)
    assert sqnr(trainable(*batches[2]), run(path, batches[2][0])) > 60
    assert fxq.analyze(trainable, batches).error.sqnr > 30


def test_norms_follow_the_users_modes_and_configure():
    blocks = [nn.Sequential(nn.Conv2d(3, 3, 1), uneven(nn.BatchNorm2d(3, momentum=None))) for _ in range(3)]
    model, batches = nn.Sequential(*blocks), images()
    model[0].eval()
    first = fxq.prepare_qat(model, batches, batch_norm="updated", effort="fast").configure("2", batch_norm="frozen")
    trainable = fxq.prepare_qat(model, batches, effort="fast")
    trainable.load_state_dict(first.configure(enabled=False).state_dict())
    model[2].eval()
    for batch in batches:
        model(batch), trainable.train()(batch)
    torch.testing.assert_close(trainable.model.state_dict(), model.state_dict())


def test_a_batch_norm_that_starts_at_zero_learns():
    model = torchvision.models.resnet.BasicBlock(4, 4).eval()
    nn.init.zeros_(model.bn2.weight)
    trainable = fxq.prepare_qat(model, batches := noise(8, 4, 6, 6), effort="fast")
    gradients(model, batches[0]), gradients(trainable, batches[0])
    assert sqnr(model.bn2.weight.grad, trainable.model.bn2.weight.grad) > 20


def test_a_frozen_layer_keeps_its_scales():
    model = mlp(6, 8, 3)
    model[0].requires_grad_(False)
    trainable = fxq.prepare_qat(model, batches := noise(8, 6), effort="fast")
    trainable(batches[0]).square().sum().backward()
    assert [name for name, gain in trainable.quantizers.named_parameters() if gain.grad.any()] == [
        "2_activation.log_gain",
        "2_weight.log_gain",
    ]


@pytest.mark.parametrize("form", ["graph", "program", "symbolic"])
def test_a_captured_model_trains(form):
    model, batches = SmallResNet(), images()
    capture = {
        "graph": lambda: fxq.trace(model, batches[0]),
        "program": lambda: torch.export.export(model, (batches[0],)),
        "symbolic": lambda: torch.fx.symbolic_trace(model),
    }
    trainable = copy.deepcopy(fxq.prepare_qat(capture[form](), batches, effort="fast", batch_norm="updated"))
    trainable(batches[0]).sum().backward()
    torch.optim.SGD(trainable.parameters(), 0.01).step()
    assert not torch.equal(trainable.model.get_buffer("stem.1.running_mean"), model.stem[1].running_mean)
    assert sqnr(trainable.eval()(batches[1]), trainable.graph(batches[1])) > 55


@pytest.mark.parametrize("added", ["before", "after"])
def test_lora_trains_over_a_quantized_base_and_exports_merged(added, path):
    model, batches = mlp(16, 32, 32, 4), noise(16, 16)
    config = peft.LoraConfig(r=2, target_modules=["2"], lora_dropout=0.1)
    if added == "before":
        net = trainable = fxq.prepare_qat(peft.get_peft_model(copy.deepcopy(model), config), batches, scheme="w4a8")
    else:
        net = peft.get_peft_model((trainable := fxq.prepare_qat(model, batches, scheme="w4a8")).model, config)
    optimizer = torch.optim.Adam(net.parameters(), 0.03)
    for batch in batches * 5:
        optimizer.zero_grad()
        net(batch).square().sum().backward()
        optimizer.step()

    trainable.eval().export(path)
    assert trainable(batches[0]).norm() < 0.8 * model(batches[0]).norm()
    assert sqnr(trainable(batches[0]), run(path, batches[0])) > 45 and "3 of 3 layers" in trainable.summary()


def test_an_adapter_that_comes_just_before_compiling_is_rounded_with_its_layer():
    trainable = fxq.prepare_qat(mlp(16, 4), batches := noise(16, 16), effort="fast")
    peft.get_peft_model(trainable.model, peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False))
    compiled = torch.compile(trainable.eval(), backend="eager")(batches[0])
    assert sqnr(trainable.graph(batches[0]), compiled) > 80


@pytest.mark.parametrize(("index", "build"), [(1, nn.Tanh), (2, lambda: nn.Linear(8, 3))])
def test_a_replaced_module_is_not_exported_as_the_old_one(index, build, path):
    trainable = fxq.prepare_qat(mlp(6, 8, 3), noise(8, 6), effort="fast")
    trainable.model[index] = build()
    with pytest.raises(fxq.FxqError, match=f"captured at '{index}'.* before prepare_qat"):
        trainable.export(path)
