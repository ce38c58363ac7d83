"""Ordinary code that a plain trace would refuse or get wrong."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import fxq
from tests.support import Lambda, check_export, mlp, noise, skip_on, sqnr


def asserting(m, x):
    assert x.isfinite().all(), f"bad input to {m}"
    assert x.abs().max().item() < 100
    assert torch.allclose(x.softmax(-1).sum(-1), torch.ones(()))
    assert x.equal(x.relu() - (-x).relu())
    if any(column.max() > 100 for column in x.unbind(-1)):
        raise ValueError
    return x * 2


def raising(m, x):
    if not x.isnan().any():
        return x * 2
    problems = ", ".join(str(size) for size in x.shape)
    raise ValueError(problems if m.training else "NaN")


@pytest.mark.parametrize(
    "forward",
    [
        asserting,
        raising,
        lambda m, x: torchvision.transforms.Normalize([0.5], [0.2])(x),
        lambda m, x: torch.distributions.Normal(x, F.softplus(x)).entropy(),
    ],
)
def test_a_check_that_only_raises_is_no_branch(forward):
    model, (x, other) = Lambda(forward), noise(4, 1, 3, 3, count=2)
    torch.testing.assert_close(fxq.trace(model, x)(other), model(other))


def test_a_branch_that_may_raise_is_still_one():
    def forward(m, x):
        if x.sum() > 0:
            if m.training:
                raise ValueError
            return -x
        return x

    with pytest.raises(fxq.FxqError, match="depends on the values"):
        fxq.trace(Lambda(forward), torch.ones(2, 2))


def test_batched_nms_keeps_the_same_boxes_or_none():
    corners = 2 * torch.arange(12.0)[:, None] + torch.tensor([0, 0, 10, 10])

    def detect(m, x):
        scores, classes = x[0].max(1)
        return torchvision.ops.batched_nms(corners[scores > 0], scores[scores > 0], classes[scores > 0], 0.3)

    graph = fxq.trace(model := Lambda(detect), torch.randn(1, 12, 3))
    for x in (torch.randn(1, 12, 3), -torch.ones(1, 12, 3)):
        assert graph(x).equal(model(x))


def test_a_bare_squeeze_keeps_the_batch_axis_of_a_single_sample(path):
    model = Lambda(lambda m, x: m.head(x.mean((2, 3), True).squeeze()).reshape(-1, 5), head=nn.Linear(8, 5))
    batches = noise(8, 8, 2, 2)
    check_export(model, fxq.quantize(model, batches, effort="fast"), path, batches[0][:1])


def test_a_bare_squeeze_that_changes_the_result_refuses_a_single_sample():
    model = Lambda(lambda m, x: m.head(x).squeeze().softmax(0), head=nn.Linear(8, 5))
    quantized = fxq.quantize(model, batches := noise(8, 1, 8), effort="fast")
    with pytest.raises(fxq.FxqError, match="batch >= 2"):
        quantized(batches[0][:1])


def test_a_part_may_be_called_through_its_forward():
    model, batches = Lambda(lambda m, x: m.encoder.forward(x), encoder=mlp(8, 8, 4)), noise(8, 8)
    partly = fxq.quantize(model, batches, submodules=["encoder"], effort="fast")
    assert 25 < sqnr(model(batches[0]), partly(batches[0])) < 80


def test_a_part_is_calibrated_on_what_its_hook_gives_once():
    model, batches = nn.Sequential(nn.Linear(8, 4)), noise(8, 8)
    model[0].register_forward_pre_hook(lambda _, inputs: inputs[0] / 10)
    partly = fxq.quantize(model, batches, submodules=["0"], effort="fast")
    assert sqnr(model(batches[0]) - model[0].bias, partly(batches[0]) - model[0].bias) > 30


def test_a_subclass_in_the_batches_stays_out_of_the_result():
    class Scan(torch.Tensor):
        pass

    batches = noise(8, 8)
    quantized = fxq.quantize(mlp(8, 8, 4), [x.as_subclass(Scan) for x in batches], effort="fast")
    assert {type(t) for t in (*quantized.state_dict().values(), quantized(batches[0]))} == {torch.Tensor}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_part_is_named_and_may_stay_outside():
    model, batches = nn.Sequential(torch.jit.script(mlp(8, 8, 8).train()), nn.Linear(8, 4)), noise(8, 8)
    with pytest.raises(fxq.FxqError, match="'0' is TorchScript"):
        fxq.quantize(model, batches)
    partly = fxq.quantize(model, batches, submodules=["1"], effort="fast")
    assert model[0].training and sqnr(model(batches[0]), partly(batches[0])) > 30


@pytest.mark.parametrize(
    "fill", [lambda x: x.nan_to_num(0.0), lambda x: x.where(x == x, 0.0), lambda x: x.masked_fill(x.isnan(), 1)]
)
@pytest.mark.sampled(3)
def test_a_model_may_fill_in_missing_values(fill, path):
    model = Lambda(lambda m, x: m.body(fill(x)), body=mlp(8, 16, 4))
    batches = [x.masked_fill(x > 1, torch.nan) for x in noise(16, 8)]
    check_export(model, quantized := fxq.quantize(model, batches, scheme="w8a8", effort="fast"), path, batches[0])
    assert quantized.sqnr > 25


REGIONS, OFFSETS = torch.tensor([[0, 1.0, 1, 5, 5], [1, 0, 2, 4, 5]]), torch.linspace(-1, 1, 8)[:, None, None]


@pytest.mark.parametrize(
    "operator",
    [
        lambda m, x: torchvision.ops.roi_align(x, REGIONS, 2),
        lambda m, x: m.deform(x, OFFSETS + x[:, :1, 1:, 1:]),
    ],
)
@pytest.mark.sampled(2)
def test_operators_of_torchvision_save_convert_and_export(operator, path):
    layers = {"conv": nn.Conv2d(3, 4, 1), "deform": torchvision.ops.DeformConv2d(4, 4, 2)}
    model, (x, *_) = Lambda(lambda m, x: operator(m, m.conv(x)), **layers), (batches := noise(2, 3, 6, 6))
    quantized = fxq.quantize(model, batches, effort="fast", dynamic_shapes={"x": []})
    quantized.save(saved := path.with_suffix(".fxq"))
    assert min(sqnr(model(x), other(x)) for other in (fxq.load(saved), quantized.convert())) > 25
    if any("deform" in op.type for op in quantized.graph.operations.values()):
        skip_on("onnxruntime", "1.24.2", "has no DeformConv")
    check_export(model, quantized, path, x)
